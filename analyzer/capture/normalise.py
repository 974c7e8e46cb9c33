"""The step that both front ends share, so that they give the same graph."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..ir import ops
from ..ir.graph import Node, Value
from .graph_builder import GraphBuilder, values_in
from .opaque import Opaque

_TAKE_ALL = ("slice", "alias")  # an eager run shows `x[:n]` as an alias, if x has no more than n rows


class Normalised(NamedTuple):
    nodes: tuple[Node, ...]
    same: Mapping[Value, Any]  # what stands for each dropped value: an earlier one, or a number

    def value(self, value: Value | None) -> Value | None:
        found = value and self.same.get(value, value)
        return found if isinstance(found, Value) else None

    def values(self, values: Iterable[Value]) -> list[Value]:
        return [found for value in values if (found := self.value(value))]


def normalise(
    builder: GraphBuilder, outputs: list[Value], layer_results: list[Value], opaque: Sequence[Opaque]
) -> Normalised:
    """Drops ops that change nothing or that nothing needs, and links the rest."""
    sliced: set[Value] = set()
    same: dict[Value, Any] = dict(builder.numbers)
    declared = {each.name: each.declaration for each in opaque if each.is_op}
    kept = []
    for node in builder.nodes:
        if node.op == ops.OPAQUE:
            wrapped = opaque[node.args["tag"]]
            node.op, node.declared, node.args = wrapped.name, wrapped.declaration, {"inputs": node.args["inputs"]}
        elif declared:
            node.declared = declared.get(node.op)
        source = ops.first_operand(node)
        if source and not node.declared and _changes_nothing(node, source):
            same[node.output] = same.get(source, source)
            if node.op in _TAKE_ALL or source in sliced:
                sliced.add(node.output)
            continue
        node.sliced = bool(sliced) and not sliced.isdisjoint(values_in(list(node.args.values())))
        inputs: dict[Value, None] = {}
        for name, arg in node.args.items():
            if type(arg) is Value or type(arg) is list:
                node.args[name] = _rewired(arg, same, inputs)
        node.inputs = tuple(inputs)
        kept.append(node)
    wanted, layer_results = (Normalised((), same).values(values) for values in (outputs, layer_results))
    return Normalised(_linked(_needed(kept, wanted, set(layer_results))), same)


def _rewired(arg: Any, same: Mapping[Value, Any], inputs: dict[Value, None]) -> Any:
    if type(arg) is list:
        return [_rewired(item, same, inputs) for item in arg]
    if type(arg) is Value and type(arg := same.get(arg, arg)) is Value:
        inputs[arg] = None
    return arg


def _changes_nothing(node: Node, source: Value) -> bool:
    if node.op in ops.DROPOUTS:
        return node.args["train"] is False or node.args["p"] == 0
    if node.op in ops.COPIES:
        return node.op != "to" or (source.dtype is not None and source.dtype == node.output.dtype)
    return node.op == "slice" and source.shape is not None and source.shape == node.output.shape


def _needed(nodes: list[Node], outputs: Iterable[Value], layer_results: set[Value]) -> list[Node]:
    """A layer stays even if the model drops its result, so that the plan can say so."""
    wanted = set(outputs)
    needed = []
    for node in reversed(nodes):
        is_result = not layer_results.isdisjoint(node.outputs)
        if (
            not wanted.isdisjoint(node.outputs)
            or (is_result and node.op not in ops.MOVES and node.op != ops.ESCAPE)
            or _is_escape(node)
        ):
            wanted.update(node.inputs)
            needed.append(node)
        elif is_result:
            layer_results.update(node.inputs)
    return needed[::-1]


def _is_escape(node: Node) -> bool:
    return node.op == ops.ESCAPE and bool(node.inputs)


def _linked(nodes: list[Node]) -> tuple[Node, ...]:
    for index, node in enumerate(nodes):
        node.index = index
        for value in node.inputs:
            value.users.append(node)
        for position, value in enumerate(node.outputs):
            value.name, value.producer = f"{index}.{position}" if position else str(index), node
    return tuple(nodes)
