"""What the analysis could not see, and other things that the user should be told."""

from collections.abc import Iterator

from ..errors import listed
from ..ir import ops
from ..ir.graph import Graph, Node, Slot, Value
from ..ir.search import search
from .flow import Flow
from .layers import Layer
from .ranges.propagate import Ranges
from .ranges.rules import RULES
from .towers import side_inputs

_LARGE = 2**20  # elements; a matrix is also large if it is a hundredth of the model
_SMALL = 1024
_RANGE_RATIO = 16  # half of the bits of an 8-bit scale


def find_blind_spots(graph: Graph, flow: Flow, layers: dict[str, Layer], ranges: Ranges) -> list[str]:
    return [
        *graph.notes,
        *([] if layers else ["No weighted layer was found. Weights must be parameters, not constants or buffers."]),
        *_left_out(graph, layers),
        *_without_rule(graph, flow),
        *_escapes(graph, flow, ranges),
        *_kept_state(graph, flow),
        *_uneven_joins(graph, flow, ranges),
    ]


def left_alone(graph: Graph, layers: dict[str, Layer]) -> dict[Value, Slot]:
    """The parameters that are no layer's weight."""
    claimed = {weight for layer in layers.values() for weight in layer.weights.values()}
    return {value: slots[0] for value, slots in graph.parameters.items() if value not in claimed}


def idle_weights(graph: Graph, layers: dict[str, Layer]) -> list[Slot]:
    """The matrices that nothing read, and that no sibling expert speaks for."""
    return [
        slot
        for value, slot in left_alone(graph, layers).items()
        if not value.users and len(value.shape or ()) > 1 and (_is_matrix(value) or slot.layer == slot.module)
    ]


def _is_matrix(value: Value) -> bool:
    return sum(size > 1 for size in value.shape or ()) > 1


def _left_out(graph: Graph, layers: dict[str, Layer]) -> Iterator[str]:
    total = sum(value.numel for value in graph.parameters)
    if idle := [slot.layer for slot in idle_weights(graph, layers)]:
        yield f"These layers never ran on the example, so they stay in float: {listed(idle, 24)}."
    large = [
        f"{slot.name} (read by {value.users[0].op})"
        for value, slot in left_alone(graph, layers).items()
        if value.users and _is_matrix(value) and value.numel >= min(_LARGE, max(_SMALL, total / 100))
    ]
    if large:
        yield f"These large matrices are no layer's weight, so they stay in float: {listed(large)}."


def _without_rule(graph: Graph, flow: Flow) -> Iterator[str]:
    suspects = [
        node
        for node in graph.nodes
        if node.op not in RULES
        and not node.declared
        and any(value in flow.depth and not value.is_integer for value in node.outputs)
    ]

    def ends(node: Node) -> bool:
        return flow.is_layer(node) or all(value.is_integer for value in node.outputs)

    blocking = {
        node.op: node.source
        for node in reversed(suspects)
        if any(flow.is_layer(after) for after in search(node, stop=ends))
    }
    if blocking:
        places = (f"{op} ({source})" for op, source in sorted(blocking.items()))
        yield f"These ops have no range rule, so their outputs count as signed and unbounded: {listed(places)}."


def _escapes(graph: Graph, flow: Flow, ranges: Ranges) -> Iterator[str]:
    escapes = [node for node in graph.find(ops.ESCAPE) if flow.activations(node)]
    if branches := [node for node in escapes if node.args["how"] == "branch"]:
        # Libraries test a mask to pick a faster kernel. A layer behind such a test shows as never run.
        masks = side_inputs(graph, flow)
        if places := [node.source for node in branches if node.inputs[0] not in masks]:
            yield f"Control flow depends on data at {listed(places)}. Only the example's path was seen."
    if places := [node.source for node in escapes if node.args["how"] == "memory"]:
        yield f"A tensor leaves for raw memory or NumPy at {listed(places)}. What happens to it there was not seen."
    if ranges.leak:
        yield (
            f"A tensor's data is read into Python at {ranges.leak.source or ranges.leak.scope}. "
            "Later control flow may depend on it, and no range after it relies on a Python number."
        )


def _kept_state(graph: Graph, flow: Flow) -> Iterator[str]:
    if not graph.state:
        return
    holders = [name or "the model" for name in sorted(graph.state.unsettled or graph.state.modules)]
    if graph.state.unsettled:
        yield (
            f"Something that is kept in {listed(holders)} changes between calls, so no range is claimed for the "
            "tensors that pass there. If it is only a log or a counter, keep it in a hook instead."
        )
    elif any(node.args["how"] == "state" and flow.activations(node) for node in graph.find(ops.ESCAPE)):
        yield (
            f"A tensor is kept between calls, in {listed(holders)}. "
            "The ranges hold on later calls too, but layers and roles are those of the first."
        )


def _uneven_joins(graph: Graph, flow: Flow, ranges: Ranges) -> Iterator[str]:
    def size(value: Value) -> float:
        return abs(ranges[value]).high

    found: dict[str, Node] = {}
    for node in graph.find("cat", "stack"):
        parts = sorted((v for v in flow.activations(node) if not v.is_integer and v.numel and size(v)), key=size)
        if parts and size(parts[0]) <= 1 and size(parts[-1]) >= _RANGE_RATIO * size(parts[0]):
            found.setdefault(f"{ranges[parts[0]]} with {ranges[parts[-1]]} at {node.source}", node)
    for join, node in found.items():
        where = f" in {node.scope}" if node.scope else ""
        yield (
            f"A concatenation{where} joins ranges {join}. One scale would erase the smaller part, "
            "so keep the result in float or scale the parts alike."
        )
