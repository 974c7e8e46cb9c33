"""Reparses a TorchScript graph into our nodes.

It works like an interpreter. Constants, sizes, lists and modules are ordinary Python objects, so
the arithmetic and branches on them happen here, as they do in an eager run. Only ops on tensors are kept.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ir import ops
from ..ir.graph import Value
from .containers import UNINITIALIZED, Containers, settled
from .graph_builder import Meta, Place, values_in
from .inputs import Arguments
from .run import Run
from .schemas import signature
from .sources import source_line
from .static_ops import UNKNOWN, fold

_TRACED_FRAME = re.compile(r"^(.+)\((\d+)\): (.*)$", re.MULTILINE)
_SCRIPTED_FRAME = re.compile(r'File "(.+)", line (\d+)()')
_WRITES_CONTAINER = re.compile(r"[\])]\(\w!\)")  # as in "t[](a!) self"; a list of written tensors is "Tensor(a!)[]"
_MAX_UNROLLED = 32
_NO_EFFECT = ops.names("prim::RaiseException prim::Print prim::Enter prim::Exit aten::warn")


@dataclass(frozen=True)
class ScriptedCall:
    module: str
    forward: Any
    arguments: Arguments


@dataclass(frozen=True)
class _Module:
    handle: Any


class Translator:
    def __init__(self, run: Run, scripted_calls: Sequence[ScriptedCall]) -> None:
        self._run, self._builder, self._scripted_calls = run, run.builder, scripted_calls
        self._sources = {id(tensor): value for tensor, value in run.sources}
        self._env: dict[int, Any] = {}
        self._place = Place("", 0, "")
        self._lines: dict[str, str] = {}
        self._containers = containers = Containers(run.builder, lambda: self._place)
        self._assigned: dict[str, list[Any]] = {}  # what scripted code has stored in attributes, by their name
        self._scripted: str | None = None  # the scripted module that is being read
        self._primitives: dict[str, Callable[[Any, list[Any]], Sequence[Any]]] = {
            "prim::ListConstruct": lambda node, operands: [operands],
            "prim::TupleConstruct": lambda node, operands: [operands],
            "prim::DictConstruct": lambda node, operands: [dict(zip(operands[::2], operands[1::2], strict=True))],
            "prim::ListUnpack": lambda node, operands: containers.unpack(operands[0], node.outputsSize()),
            "prim::TupleUnpack": lambda node, operands: containers.unpack(operands[0], node.outputsSize()),
            "prim::TupleIndex": lambda node, operands: [containers.item(*operands)],
            "aten::__getitem__": lambda node, operands: [containers.item(*operands)],
            "prim::unchecked_cast": lambda node, operands: operands,
            "prim::Uninitialized": lambda node, operands: [UNINITIALIZED],
            "prim::GetAttr": self._attribute,
            "prim::SetAttr": self._assign,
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
            return self._run.swapped_in(item) or self._run.constant(item, self._place)
        if isinstance(item, list | tuple):
            return [self._imported(part) for part in item]
        if isinstance(item, dict):
            return {key: self._imported(part) for key, part in item.items()}
        return item if isinstance(item, int | float | str | Value | None) else str(item)

    def _op(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        kind, schema, containers = node.kind(), node.schema(), self._containers
        if operands and isinstance(operands[0], list | dict) and _WRITES_CONTAINER.search(schema):
            containers.change(kind, operands[0], operands[1:])
            return [containers.any_item(operands[0]) for _ in range(node.outputsSize())]
        if not any(map(containers.is_blurred, operands)):
            folded = fold(node, schema, operands, self._builder.numbers)
            if folded is not UNKNOWN:
                return [folded]
        place = self._locate(node)
        operands = [containers.operand(operand) for operand in operands]
        if kind == ops.OPAQUE and operands[2] < 0:
            return [self._scripted_call(self._scripted_calls[-operands[2] - 1], *operands[:2])]
        metas = list(_metas(node))
        if schema == "(no schema)" or len((known := signature(schema)).names) != len(operands):
            return self._builder.emit(kind, {"inputs": operands}, metas, place)
        if known.op in ops.NUMBERS and isinstance(operands[0], Value) and operands[0].shape is not None:
            # In an eager run this number passes through Python.
            self._builder.emit(ops.ESCAPE, {"self": operands[0], "how": "number"}, [((), "float32")], place)
        outputs = self._builder.add(known, dict(zip(known.names, operands, strict=True)), metas, place)
        return [list(outputs)] if _unpacked_from(node) else outputs

    def _attribute(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        (owner,), name = operands, node.s("name")
        if not isinstance(owner, _Module):  # an instance of a scripted class
            return [self._containers.unknown([owner, *self._assigned.get(name, ())])]
        item = owner.handle.getattr(name)
        if isinstance(item, torch.ScriptModule):
            return [_Module(item)]
        return [self._containers.either([self._imported(item), *self._assigned.get(name, ())])]

    def _assign(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        self._assigned.setdefault(node.s("name"), []).append(self._containers.unknown(operands[1]))
        return []

    def _assume_assigned(self, nodes: Iterable[Any]) -> None:
        """Any attribute that these nodes set may hold anything already."""
        for node in nodes:
            if node.kind() == "prim::SetAttr":
                self._assign(node, [None, None])

    def _if(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        then, otherwise = node.blocks()
        if isinstance(operands[0], bool):
            return self._block(then if operands[0] else otherwise, [])
        self._builder.uncertain += 1
        branches = [self._block(then, []), self._block(otherwise, [])]
        self._builder.uncertain -= 1
        self._locate(node)
        return [self._containers.either(list(options)) for options in zip(*branches, strict=True)]

    def _loop(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        """Unrolled for as long as it is certain to go on, as a loop over a list of modules is."""
        (body,), (rounds, going, *carried) = node.blocks(), operands
        for index in range(_MAX_UNROLLED):
            if going is False or (isinstance(rounds, int) and index >= rounds):
                return carried
            if going is not True or not isinstance(rounds, int):
                break
            going, *carried = self._block(body, [index, *carried])
        return self._any_rounds(body, carried, self._locate(node))

    def _any_rounds(self, body: Any, initial: list[Any], place: Place) -> Sequence[Any]:
        """The body is read once. So whatever one round may hand to the next is unknown on entry."""
        containers = self._containers
        inner = list(_nested_nodes(body))
        self._assume_assigned(inner)
        if written := {each.inputsAt(0).unique() for each in inner if "!)" in each.schema()}:
            used = {value.unique() for each in inner for value in each.inputs()}
            own = {value.unique() for each in (*inner, body.paramNode()) for value in each.outputs()}
            for key in sorted((used - own) & self._env.keys()):
                item = self._env[key]
                if isinstance(item, Value) and item.origin not in ("parameter", "buffer"):
                    self._builder.forget(item, place)
                elif isinstance(item, list | dict) and (key in written or values_in(settled(item))):
                    containers.blurred.append(item)
        self._builder.uncertain += 1
        _, *results = self._block(body, [containers.unknown(each) for each in (None, *initial)])
        self._builder.uncertain -= 1
        return [containers.either(list(options)) for options in zip(initial, results, strict=True)]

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
        self._assume_assigned(_nested_nodes(call.forward.inlined_graph))  # by an earlier call
        (result,) = self.graph(call.forward.inlined_graph, [_Module(call.forward.owner), *operands])
        self._scripted = None
        leaves = values_in(settled([result]))
        in_order = len(leaves) == len(results) and not self._containers.blurred
        return leaves if in_order else [self._containers.any_item(leaves) for _ in results]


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
