"""The step that both front ends share, so that they give the same graph."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..ir import ops
from ..ir.graph import ModuleCall, Node, Value
from .builder import Builder
from .opaque import Opaque


def normalise(
    builder: Builder,
    outputs: list[Value],
    layer_results: list[Value],
    opaque: Sequence[Opaque],
    calls: Sequence[ModuleCall],
) -> tuple[tuple[Node, ...], tuple[Value, ...], tuple[ModuleCall, ...]]:
    """Drops ops that change nothing or that nothing needs, and links the rest. Returns them, the outputs and calls."""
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
            continue
        inputs: dict[Value, None] = {}
        for name, arg in node.args.items():
            if type(arg) is Value or type(arg) is list:
                node.args[name] = _rewired(arg, same, inputs)
        node.inputs = tuple(inputs)
        kept.append(node)
    results = tuple(value for output in outputs if isinstance(value := same.get(output, output), Value))
    nodes = _linked(_needed(kept, results, {same.get(value, value) for value in layer_results}))
    return nodes, results, tuple(_rewired_call(call, same) for call in calls)


def _rewired_call(call: ModuleCall, same: Mapping[Value, Any]) -> ModuleCall:
    returned = (value and same.get(value, value) for value in call.returned)
    return call._replace(returned=tuple(value if isinstance(value, Value) else None for value in returned))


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
        return node.op != "to" or source.dtype == node.output.dtype is not None
    return node.op == "slice" and source.shape == node.output.shape is not None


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
