"""Shortcuts: the only layer on one branch of an add, where the other branch from the fork is deeper."""

from ..ir.graph import Graph, Node, Value
from ..ir.search import search
from .flow import Flow


def find_shortcuts(graph: Graph, flow: Flow) -> set[Node]:
    found = set()
    for add in graph.find("add"):
        branches = sorted(flow.activations(add), key=flow.depth.__getitem__)
        if len(branches) == 2 and 0 < flow.depth[branches[0]] < flow.depth[branches[1]]:
            layer = _only_layer(branches[0], flow)
            if layer and _is_bypassed(layer, branches[1], flow):
                found.add(layer)
    return found


def _level(node: Node, flow: Flow) -> int:
    return flow.depth.get(node.output, -1) if node.outputs else -1


def _only_layer(value: Value, flow: Flow) -> Node | None:
    """The layer that gives `value` its depth, if there is just one."""
    depth = flow.depth[value]
    layers = search(
        value,
        "backward",
        target=lambda node: flow.is_layer(node) and _level(node, flow) == depth,
        stop=lambda node: _level(node, flow) < depth,
        first_match=True,
    )
    return layers[0] if len(layers) == 1 else None


def _is_bypassed(layer: Node, other: Value, flow: Flow) -> bool:
    """Whether `other` comes from the layer's input by two layers or more, and not by this one.

    Both searches end at the fork's depth, so a mask that every block reads is never taken for it.
    """
    depth = _level(layer, flow) - 1
    branch = search(other, "backward", stop=lambda node: _level(node, flow) < depth)
    if layer in branch:
        return False
    data = flow.calls[layer][0].data
    before = search(data, "backward", stop=lambda node: flow.is_layer(node) or _level(node, flow) < depth)
    forks = [data, *(value for node in before if not flow.is_layer(node) for value in node.inputs)]
    layers_since_fork = {value: 0 for value in forks if flow.depth.get(value) == depth}
    for node in sorted(branch, key=lambda node: node.index):
        counts = [layers_since_fork[value] for value in node.inputs if value in layers_since_fork]
        if counts:
            layers_since_fork.update(dict.fromkeys(node.outputs, max(counts) + flow.is_layer(node)))
    return layers_since_fork.get(other, 0) >= 2
