"""The weighted layers in order, with side branches nested."""

from typing import Any

from ..ir.graph import Graph, Node, Value
from .flow import Flow
from .layers import Layer


def outline(graph: Graph, flow: Flow, layers: dict[str, Layer]) -> list[Any]:
    """Names along the deepest path. Any other branch is a list, right after the layer that it forks from."""
    named: dict[Node, list[str]] = {}
    for name, layer in layers.items():
        if layer.calls:
            named.setdefault(layer.calls[0].node, []).append(name)

    latest: dict[Value, Node | None] = {}  # the layer that gives each value its depth
    parent: dict[Node, Node | None] = {}
    for node in graph.nodes:
        deepest = max(reversed(flow.activations(node)), key=flow.depth.__getitem__, default=None)
        before = latest.get(deepest) if deepest else None
        if node in named:
            parent[node] = before
        latest.update(dict.fromkeys(node.outputs, node if node in named else before))

    height = dict.fromkeys(parent, 0)
    children: dict[Node | None, list[Node]] = {}
    for node, before in reversed(parent.items()):
        children.setdefault(before, []).insert(0, node)
        if before:
            height[before] = max(height[before], height[node] + 1)

    result: list[Any] = []
    pending: list[tuple[Node | None, list[Any]]] = [(None, result)]
    while pending:
        at, branch = pending.pop()
        branch += named[at] if at else []
        if after := children.get(at):
            main = max(after, key=height.__getitem__)
            sides: dict[Node | None, list[Any]] = {node: [] for node in after if node is not main}
            branch += sides.values()
            pending += [*sides.items(), (main, branch)]
    return result
