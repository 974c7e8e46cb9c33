"""The layers at a model's ends: first, last, and those whose result is thrown away."""

from ..ir import ops
from ..ir.graph import Graph, Node
from .flow import Flow
from .layers import Layer


def boundary_roles(graph: Graph, flow: Flow, layers: dict[str, Layer]) -> dict[str, set[str]]:
    live = {value.producer for value in graph.outputs} | set(graph.find(ops.ESCAPE))
    followed: set[Node | None] = set()  # by a live layer
    for node in reversed(graph.nodes):
        if node in live:
            before = [value.producer for value in node.inputs]
            live.update(before)
            if node in followed or flow.is_layer(node):
                followed.update(before)

    roles: dict[str, set[str]] = {"first": set(), "last": set(), "unused": set()}
    for name, layer in layers.items():
        calls = [call for call in layer.calls if call.node in live]
        if layer.calls and not calls:
            roles["unused"].add(name)
        if layer.kind != "embedding" and any(flow.depth.get(call.data) == 0 for call in calls):
            roles["first"].add(name)
        if any(call.node not in followed for call in calls):
            roles["last"].add(name)
    return roles
