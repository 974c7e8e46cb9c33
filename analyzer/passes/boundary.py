"""The layers at a model's ends: first, last, decoding steps, and those whose result is thrown away."""

from ..ir import ops
from ..ir.graph import Graph, Node
from ..ir.search import upstream
from .flow import Call, Flow
from .layers import Layer

_MAX_COORDINATES = 3  # a decoding step gives a distance, or a point in space


def boundary_roles(graph: Graph, flow: Flow, layers: dict[str, Layer]) -> dict[str, set[str]]:
    decoding = {name for name, layer in layers.items() if all(_is_expectation(layer, call) for call in layer.calls)}
    learned = {call.node for name, layer in layers.items() if name not in decoding for call in layer.calls}
    live = {value.producer for value in graph.outputs} | set(graph.find(ops.ESCAPE))
    followed: set[Node | None] = set()  # by a live, learned layer
    for node in reversed(graph.nodes):
        if node in live:
            before = [value.producer for value in node.inputs]
            live.update(before)
            if node in followed or node in learned:
                followed.update(before)

    roles: dict[str, set[str]] = {"first": set(), "last": set(), "unused": set(), "decoding": decoding}
    for name, layer in layers.items():
        calls = [call for call in layer.calls if call.node in live]
        if layer.calls and not calls:
            roles["unused"].add(name)
        if layer.kind != "embedding" and any(flow.depth.get(call.data) == 0 for call in calls):
            roles["first"].add(name)
        if any(call.node not in followed for call in calls):
            roles["last"].add(name)
    return roles


def _is_expectation(layer: Layer, call: Call) -> bool:
    """Whether the layer turns a softmax over bins into a coordinate. Its weights are then the bins' positions."""
    has_bias = call.node.op == "addmm" or call.node.args.get("bias") is not None
    if layer.kind not in ("conv", "linear") or has_bias or layer.channels > _MAX_COORDINATES:
        return False
    *_, probabilities = upstream(call.data, ops.moved_from)
    softmax = probabilities.producer
    if not (softmax and softmax.op == "softmax" and probabilities.shape):
        return False
    axis = softmax.args["dim"]
    return isinstance(axis, int) and [probabilities.shape[axis]] == layer.widths
