"""What every lowering does.

An operator whose operands are marked is rewritten into the form that the runtime has an integer kernel for. Any other
reader gets the dequantized tensor, so the file is right even where it is not fast.
"""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from functools import cache

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes.common import RemoveUnusedNodesPass

from analyzer import QuantplanError

from ....formats.tensor import QuantizedTensor
from ....rounding.spool import Weights
from ..editor import GraphEditor, constant_of, replace
from ..marks import ActivationMark, Mark, WeightMark, mark_index
from ..names import OPSET, WEIGHTS_KEY
from .grids import Grids
from .qnn_grids import Observe
from .weights import Kernel, Weight

_MOVES = {"Transpose", "Slice", "Split", "Reshape", "Squeeze", "Unsqueeze", "Identity"}


class Lowering(ABC):
    grids_class: type[Grids]

    def __init__(self, model: ir.Model, marks: list[Mark], rounded: Weights, observe: Observe | None) -> None:
        self.model, self.op, self.observe = model, GraphEditor(model.graph), observe
        self.grids = self.grids_class(self.op)
        self.weights: dict[ir.Value | None, Weight] = {}
        self.names: dict[str, list[str]] = defaultdict(list)  # of each layer's integer weights
        self._marks, self._rounded = marks, cache(lambda name: rounded[name].to("cpu"))

    def run(self) -> None:
        self._rewrite_kernels()
        RemoveUnusedNodesPass()(self.model)
        self._rewrite_other_marks()
        RemoveUnusedNodesPass()(self.model)
        self.finish()
        if any(mark_index(node) is not None for node in self.model.graph.all_nodes()):
            raise QuantplanError(
                "A quantized layer lies inside a branch or loop of the ONNX graph. Skip it in the plan."
            )
        self.model.graph.sort()
        self.model.metadata_props[WEIGHTS_KEY] = json.dumps(self.names)

    @abstractmethod
    def rewrite(self, node: ir.Node) -> None:
        """Puts a node that reads a quantized weight on an integer kernel, if there is one for it."""

    @abstractmethod
    def dequantized_rows(self, weight: Weight) -> ir.Value:
        """For any other reader of a matrix with one row for each channel."""

    def finish(self) -> None:  # noqa: B027
        """Once no mark is left."""

    def rounded(self, source: ir.Value, mark: ActivationMark) -> ir.Value:
        return self.grids.rounded(source, self.grids.of(mark.quantizer))

    def mark_of(self, value: ir.Value | None) -> Mark | None:
        index = mark_index(node) if value is not None and (node := value.producer()) else None
        return None if index is None else self._marks[index]

    def input_of(self, node: ir.Node) -> tuple[ir.Value, ActivationMark] | None:
        """The first operand before its rounding, if it has one."""
        mark = self.mark_of(marked := node.inputs[0])
        return (marked.producer().inputs[0], mark) if isinstance(mark, ActivationMark) else None  # type: ignore

    def codes(self, weight: Weight, as_bytes: bool = False) -> ir.Value:
        value = self.op.codes(weight.codes, weight.tensor.spec.bits, f"{weight.layer}.codes")
        if as_bytes and weight.tensor.spec.bits != 8:
            value = self.op("Cast", value, to=ir.DataType.INT8)  # done once, when the file is loaded
        self.names[weight.layer].append(str(value.name))
        return value

    def integer_bias(self, kernel: Kernel, input_scale: np.float32) -> ir.Value:
        unit = kernel.scales * input_scale
        return self.op("DequantizeLinear", (kernel.bias / unit).round().astype(np.int32), unit, axis=0)

    def _rewrite_kernels(self) -> None:
        for node in list(self.model.graph):
            self.op.before = node
            if isinstance(mark := self.mark_of(node.outputs[0]), WeightMark):
                self.weights[node.outputs[0]] = Weight.as_stored(mark.layer, self._rounded(mark.name))
            elif node.op_type in _MOVES and node.inputs[0] in self.weights:
                self._follow(node)
            elif any(value in self.weights for value in node.inputs):
                self.rewrite(node)

    def _rewrite_other_marks(self) -> None:
        for node in list(self.model.graph):
            self.op.before, source, result = node, node.inputs[0] if node.inputs else None, node.outputs[0]
            mark = self.mark_of(result)
            if isinstance(mark, WeightMark):
                replace(result, self._dequantized(mark.layer, self._rounded(mark.name)))
            elif mark and source:
                replace(result, self.rounded(source, mark))
            else:
                self.grids.follow(node)

    def _follow(self, node: ir.Node) -> None:
        """Codes and scales go through a transpose or a slice as the weight would."""
        weight = self.weights[node.inputs[0]]
        others = {value.name: constant_of(value) for value in node.inputs[1:] if value is not None}
        if all(each is not None for each in others.values()):
            run = ReferenceEvaluator(ir.to_proto(node), opsets={"": OPSET}).run
            moved = (run(None, {node.inputs[0].name: each, **others}) for each in weight.arrays)  # type: ignore
            for value, *arrays in zip(node.outputs, *moved, strict=True):
                self.weights[value] = weight.with_arrays(*arrays)

    def _dequantized(self, layer: str, tensor: QuantizedTensor) -> ir.Value:
        op, layout = self.op, tensor.layout
        rows = self.dequantized_rows(Weight.as_rows(layer, tensor))
        if tensor.balance is not None:
            rows = op("Div", rows, tensor.balance.numpy())
        moved = op("Reshape", rows, [layout.blocked[axis] for axis in layout.order])
        return op("Reshape", op("Transpose", moved, perm=np.argsort(layout.order).tolist()), list(layout.shape))


def matrix_of(node: ir.Node, weight: Weight | None) -> Weight | None:
    """What a plain product multiplies its first operand by, with a column for each output channel."""
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
    if node.op_type not in ("MatMul", "Gemm") or weight is None or weight.codes.ndim != 2 or not is_plain:
        return None
    return weight.map(np.transpose) if settings.get("transB") else weight


def bias_of(node: ir.Node) -> ir.Value | None:
    return node.inputs[2] if len(node.inputs) > 2 else None
