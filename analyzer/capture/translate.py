"""Reparses a TorchScript graph into our nodes.

It works like an interpreter. Constants, sizes, lists and modules are ordinary Python objects, so
the arithmetic and branches on them happen here, as they do in an eager run. Only ops on tensors are kept.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ir import ops
from ..ir.graph import Value
from .builder import Meta, Place, values_in
from .folding import UNKNOWN, fold
from .inputs import Arguments
from .run import Run, meta_of
from .schemas import signature
from .sources import source_line

_TRACED_FRAME = re.compile(r"^(.+)\((\d+)\): (.*)$", re.MULTILINE)
_SCRIPTED_FRAME = re.compile(r'File "(.+)", line (\d+)()')
_NO_EFFECT = ops.names("prim::RaiseException prim::Print prim::SetAttr prim::Enter prim::Exit aten::warn")


@dataclass(frozen=True)
class ScriptedCall:
    module: str
    forward: Any
    arguments: Arguments


@dataclass(frozen=True)
class _Object:
    """A scripted module."""

    handle: Any


class Translator:
    def __init__(self, run: Run, scripted_calls: Sequence[ScriptedCall]) -> None:
        self._run, self._builder, self._scripted_calls = run, run.builder, scripted_calls
        self._sources = {id(tensor): value for tensor, value in run.sources}
        self._env: dict[int, Any] = {}
        self._place = Place("", 0, "")
        self._lines: dict[str, str] = {}
        self._blurred: list[Any] = []  # containers that changed in a branch or loop: their order is not known
        self._scripted: str | None = None  # the scripted module that is being read
        self._primitives: dict[str, Callable[[Any, list[Any]], Sequence[Any]]] = {
            "prim::ListConstruct": lambda node, operands: [operands],
            "prim::TupleConstruct": lambda node, operands: [operands],
            "prim::DictConstruct": self._dict,
            "prim::ListUnpack": self._unpack,
            "prim::TupleUnpack": self._unpack,
            "prim::TupleIndex": self._item,
            "aten::__getitem__": self._item,
            "aten::append": self._append,
            "aten::_set_item": self._set_item,
            "prim::unchecked_cast": lambda node, operands: operands,
            "prim::Uninitialized": lambda node, operands: [None],
            "prim::GetAttr": self._attribute,
            "prim::If": self._if,
            "prim::Loop": self._loop,
            "prim::PythonOp": self._python,
            **dict.fromkeys(_NO_EFFECT, lambda node, operands: [None] * node.outputsSize()),
        }

    def graph(self, graph: Any, inputs: Sequence[Any]) -> list[Any]:
        outer, self._env = self._env, {}
        results = self._block(graph, inputs)
        self._env = outer
        return results

    def _block(self, block: Any, inputs: Sequence[Any]) -> list[Any]:
        env = self._env
        env.update(zip((value.unique() for value in block.inputs()), inputs, strict=True))
        for node in block.nodes():
            kind = node.kind()
            if kind == "prim::Constant":
                env[node.output().unique()] = self._constant(node)
                continue
            operands = [env[node.inputsAt(index).unique()] for index in range(node.inputsSize())]
            for index, result in enumerate(self._primitives.get(kind, self._op)(node, operands)):
                env[node.outputsAt(index).unique()] = result
        return [env[value.unique()] for value in block.outputs()]

    def _locate(self, node: Any) -> Place:
        """A node without a scope or a line keeps that of the node before it."""
        scope, call, line = self._place
        if self._scripted is not None:
            # Inlining leaves a trail such as ".layer1(Sequential).0(Block)".
            names = re.findall(r"\.?([^.()]+)\([^()]*\)", node.getModuleHierarchy())
            path = ".".join(filter(None, (self._scripted, *(name for name in names if name != "SELF"))))
            scope = path if path in self._run.modules else self._scripted
        elif name := node.scopeName():
            call = int(name.rpartition("/")[2])
            scope = self._run.scopes[call]
        text = node.sourceRange()
        if text not in self._lines:
            pattern = _SCRIPTED_FRAME if text.lstrip().startswith("File ") else _TRACED_FRAME
            self._lines[text] = source_line((m[1], int(m[2]), m[3]) for m in pattern.finditer(text))
        self._place = Place(scope, call, self._lines[text] or line)
        return self._place

    def _constant(self, node: Any) -> Any:
        if not node.hasAttribute("value"):
            return None
        constant = node.output().toIValue()
        if isinstance(constant, Tensor) and constant.dim():
            self._locate(node)
        return self._imported(constant)

    def _imported(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            if id(item) in self._sources:
                return self._sources[id(item)]
            number = item.item() if item.dim() == 0 and not item.is_complex() else None
            return self._builder.constant(meta_of(item), number, self._place)
        if isinstance(item, list | tuple):
            return [self._imported(part) for part in item]
        if isinstance(item, dict):
            return {key: self._imported(part) for key, part in item.items()}
        return item if isinstance(item, int | float | str | Value | None) else str(item)

    def _op(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        schema = node.schema()
        if not any(map(self._is_blurred, operands)):
            folded = fold(node, schema, operands, self._builder.numbers)
            if folded is not UNKNOWN:
                return [folded]
        place = self._locate(node)
        originals = operands
        operands = [self._any_item(o) if self._is_blurred(o) else _settled(o) for o in originals]
        if node.kind() == ops.OPAQUE and operands[2] < 0:
            return [self._scripted_call(self._scripted_calls[-operands[2] - 1], *operands[:2])]
        metas = list(_metas(node))
        if schema == "(no schema)" or len((known := signature(schema)).names) != len(operands):
            return self._builder.emit(node.kind(), {"inputs": operands}, metas, place)
        if known.op in ops.NUMBERS and isinstance(operands[0], Value) and operands[0].shape is not None:
            # In an eager run this number passes through Python.
            self._builder.emit(ops.ESCAPE, {"self": operands[0], "how": "number"}, [((), "float32")], place)
        if known.written and (changed := [o for o in originals[:1] if isinstance(o, list | dict)]):
            self._blurred += changed
            _contents(changed[0]).extend(values_in(operands[1:]))
        args = dict(zip(known.names, operands, strict=True))
        outputs = self._builder.add(known, args, metas, place)
        return [list(outputs)] if _unpacked_from(node) else outputs

    def _either(self, options: list[Any]) -> Any:
        """One object that stands for any of several."""
        options = [option for option in options if option is not None] or [None]
        first = options[0]
        if all(option is first for option in options):
            return first
        if all(type(option) is list and len(option) == len(first) for option in options):
            return [self._either(list(parts)) for parts in zip(*options, strict=True)]
        return self._any_item(options)

    def _is_blurred(self, container: Any) -> bool:
        return any(container is other for other in self._blurred)

    def _dict(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        return [dict(zip(operands[::2], operands[1::2], strict=True))]

    def _unpack(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        (container,) = operands
        if isinstance(container, list) and len(container) == node.outputsSize() and not self._is_blurred(container):
            return container
        return [self._any_item(container) for _ in range(node.outputsSize())]

    def _item(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        container, key = operands
        if not self._is_blurred(container):
            if isinstance(container, dict) and key in container:
                return [container[key]]
            if isinstance(container, list) and isinstance(key, int) and -len(container) <= key < len(container):
                return [container[key]]
        return [self._any_item(container)]

    def _any_item(self, container: Any) -> Value:
        options = _settled(container if isinstance(container, list | dict) else [container])
        if self._builder.uncertain and self._is_blurred(container):
            options.append(None)  # it may hold what a later round of a loop adds
        item = self._builder.emit(ops.EITHER, {"options": options}, [(None, None)], self._place)
        if tensors := values_in(options):
            self._builder.share(item, tensors)
        return item[0]

    def _append(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        container, item = operands
        if not isinstance(container, list):
            return self._op(node, operands)
        container.append(item)
        if self._builder.uncertain:
            self._blurred.append(container)
        return [container]

    def _set_item(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        container, key, item = operands
        if not isinstance(container, dict) or not isinstance(key, str | int) or self._builder.uncertain:
            return self._op(node, operands)
        container[key] = item
        return []

    def _attribute(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        (owner,), name = operands, node.s("name")
        if not isinstance(owner, _Object):
            return self._op(node, operands)
        item = owner.handle.getattr(name)
        return [_Object(item) if isinstance(item, torch.ScriptModule) else self._imported(item)]

    def _if(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        then, otherwise = node.blocks()
        if isinstance(operands[0], bool):
            return self._block(then if operands[0] else otherwise, [])
        self._builder.uncertain += 1
        branches = [self._block(then, []), self._block(otherwise, [])]
        self._builder.uncertain -= 1
        self._locate(node)
        return [self._either(list(options)) for options in zip(*branches, strict=True)]

    def _loop(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        """The body is read once. So whatever one round may hand to the next is unknown on entry."""
        (body,), initial, place = node.blocks(), operands[2:], self._locate(node)

        def unknown(item: Any) -> Value:
            return self._builder.emit(ops.UNKNOWN, {"inputs": values_in(_settled([item]))}, [(None, None)], place)[0]

        inner = list(_nested_nodes(body))
        if any("!)" in each.schema() for each in inner):
            outer = {value.unique() for each in inner for value in each.inputs()} & self._env.keys()
            for item in (self._env[key] for key in sorted(outer)):
                if isinstance(item, Value) and item.origin not in ("parameter", "buffer"):
                    self._builder.forget(item, place)
                elif isinstance(item, list | dict) and (not item or values_in(_settled(item))):
                    self._blurred.append(item)
        self._builder.uncertain += 1
        _, *results = self._block(body, [unknown(None), *map(unknown, initial)])
        self._builder.uncertain -= 1
        return [self._either(list(options)) for options in zip(initial, results, strict=True)]

    def _python(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        """An autograd function. The tracer keeps the ops of its forward, which an eager run sees too."""
        if not node.hasAttribute("Subgraph"):
            return self._op(node, operands)
        results = self.graph(node.g("Subgraph"), operands)
        return [results] if node.output().type().kind() == "TupleType" else results

    def _scripted_call(self, call: ScriptedCall, inputs: list[Any], results: list[Any]) -> list[Any]:
        remaining = iter(inputs)
        arguments = call.arguments.map(lambda _: next(remaining))
        parameters = call.forward.schema.arguments[1:]
        given = dict(zip((p.name for p in parameters), arguments.args, strict=False)) | arguments.kwargs
        operands = [self._imported(given.get(p.name, p.default_value)) for p in parameters]
        self._scripted = call.module
        (result,) = self.graph(call.forward.inlined_graph, [_Object(call.forward.owner), *operands])
        self._scripted = None
        leaves = values_in(_settled([result]))
        return (
            leaves if len(leaves) == len(results) and not self._blurred else [self._any_item(leaves) for _ in results]
        )


def _contents(container: Any) -> list[Any]:
    return container if isinstance(container, list) else container.setdefault(object(), [])


def _settled(operand: Any) -> Any:
    """As a node holds it: a snapshot, with sizes as numbers."""
    if isinstance(operand, list | dict):
        return [_settled(item) for item in (operand.values() if isinstance(operand, dict) else operand)]
    return operand.item() if isinstance(operand, Tensor) else None if isinstance(operand, _Object) else operand


def _nested_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nested_nodes(inner)


def _unpacked_from(node: Any) -> Any:
    """The node that takes apart this one's list of tensors, and so knows their number and shapes."""
    if node.outputsSize() == 1 and node.output().type().kind() == "ListType":
        return next((use.user for use in node.output().uses() if use.user.kind() == "prim::ListUnpack"), None)
    return None


def _metas(node: Any) -> Iterator[Meta]:
    for output in (_unpacked_from(node) or node).outputs():
        kind = output.type()
        if kind.kind() == "TensorType":
            sizes, dtype = kind.sizes(), kind.dtype()
            yield None if sizes is None else tuple(sizes), dtype and str(dtype)[len("torch.") :]
        else:
            yield None, {"IntType": "int64", "BoolType": "bool"}.get(kind.kind())
