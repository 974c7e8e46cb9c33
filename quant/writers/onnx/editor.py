"""Adds nodes and constants to an ONNX graph."""

import hashlib
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

_FLOAT_TYPES = {"float32": ir.DataType.FLOAT, "float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}


class GraphEditor:
    """Nodes go in before `self.before`, or else last. An array or a number as an operand becomes a constant."""

    before: ir.Node | None = None

    def __init__(self, graph: ir.Graph, prefix: str = "") -> None:
        """`prefix` keeps its names apart from another editor's."""
        self.graph, self._prefix = graph, prefix
        self._numbers = count()
        self._constants: dict[Any, ir.Value] = {}

    def __call__(self, op: str, *operands: Any, **attributes: Any) -> ir.Value:
        return self.several(op, 1, *operands, **attributes)[0]

    def several(self, op: str, outputs: int, *operands: Any, **attributes: Any) -> list[ir.Value]:
        inputs = [each if each is None or isinstance(each, ir.Value) else self.constant(each) for each in operands]
        node = ir.node(op, inputs, attributes, num_outputs=outputs, name=self._name(op))
        for value in node.outputs:
            value.name = self._name(op)
        self.graph.insert_before(self.before, node) if self.before else self.graph.append(node)
        return list(node.outputs)

    def constant(self, data: Any, name: str = "constant") -> ir.Value:
        array = np.asarray(data, np.float32 if type(data) is float else None, order="C")
        value = ir.Value(name=self._name(name), shape=ir.Shape(array.shape), const_value=ir.tensor(array))
        value.dtype = ir.DataType.from_numpy(array.dtype)
        self.graph.register_initializer(value)
        return value

    def codes(self, array: np.ndarray, bits: int, name: str, may_transpose: bool = True) -> ir.Value:
        return self._stored(array, ir.DataType.INT4 if bits == 4 else ir.DataType.INT8, name, may_transpose)

    def floats(self, array: np.ndarray, stored_type: str, name: str) -> ir.Value:
        """Narrow ones become float32 when the file is loaded."""
        value = self._stored(array, _FLOAT_TYPES[stored_type], name, may_transpose=True)
        return value if stored_type == "float32" else self("Cast", value, to=ir.DataType.FLOAT)

    def _stored(self, array: np.ndarray, dtype: ir.DataType, name: str, may_transpose: bool) -> ir.Value:
        """A matrix that is already in the file, as it is or transposed, is not stored again.

        A vector is: it is small, and the runtime would not fuse a kernel whose scales another reads too.
        """
        if (key := _key(array, dtype)) not in self._constants or array.ndim == 1:
            if may_transpose and array.ndim == 2 and (other := self._constants.get(_key(array.T, dtype))):
                turned = self("Transpose", other)
                turned.name = self._name(name)
                return turned
            self._constants[key] = self.constant(array.astype(dtype.numpy()), name)
        return self._constants[key]

    def _name(self, stem: str) -> str:
        return f"{self._prefix}{stem}#{next(self._numbers)}#"  # closed, so that no name is part of another


def _key(array: np.ndarray, dtype: ir.DataType) -> Any:
    return array.shape, dtype, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(value) if value is not None else None
    return None if tensor is None else tensor.numpy()


def replace(old: ir.Value, new: ir.Value) -> None:
    """Every reader of `old` reads `new`. An output of the graph keeps its name."""
    ir.convenience.replace_all_uses_with(old, new) if not old.is_graph_output() else _replace_output(old, new)
    new.type, new.shape = old.type, old.shape


def _replace_output(old: ir.Value, new: ir.Value) -> None:
    for node, index in list(old.uses()):
        node.replace_input_with(index, new)
    producer = old.producer()
    assert producer and producer.graph
    named = ir.node("Identity", [new], outputs=[ir.Value(name=old.name, type=old.type, shape=old.shape)])
    old.name = f"{old.name}#replaced"
    producer.graph.insert_after(producer, named)
    for position, output in enumerate(producer.graph.outputs):
        if output is old:
            producer.graph.outputs[position] = named.outputs[0]
