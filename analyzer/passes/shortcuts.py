"""Shortcuts: the only layer on one branch of an add, where the other branch from the fork is deeper."""

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from ..ir.search import search, upstream
from .flow import Flow
from .towers import Inputs, streams


def find_shortcuts(graph: Graph, flow: Flow) -> set[Node]:
    candidates: list[tuple[Node, Value, Value]] = []
    for add in graph.find("add"):
        branches = sorted(flow.activations(add), key=flow.depth.__getitem__)
        if len(branches) == 2 and 0 < flow.depth[branches[0]] < flow.depth[branches[1]]:
            layer = _only_layer(branches[0], flow)
            beside = _layers_beside(layer, branches[1], flow) if layer else []
            if layer and beside and not _is_adapter(beside, layer, flow):
                candidates.append((layer, branches[0], branches[1]))
    sources = streams(graph, flow) if candidates else {}
    return {layer for layer, short, deep in candidates if not _is_conditioning(short, deep, sources)}


def _is_adapter(beside: list[Node], base: Node, flow: Flow) -> bool:
    """Whether the deeper branch is only a correction to `base`: a small pair of layers, or a low-rank product."""
    if len(beside) != 2:
        return False
    down, up, main = (flow.calls[node][0] for node in (*beside, base))
    if down.parameters[0].numel + up.parameters[0].numel < main.parameters[0].numel:
        return True
    *_, middle = upstream(up.data, ops.moved_from)
    return middle.producer is down.node and middle.numel < down.data.numel and down.kind == "linear"


def _is_conditioning(short: Value, deep: Value, sources: dict[Value, Inputs]) -> bool:
    """Whether the short branch brings side information, such as a diffusion model's time step, into the main stream.

    It is then spread over all positions, or it never saw the stream's largest input.
    """
    if 0 < short.numel < deep.numel:
        return True
    own, all_inputs = ([value.numel for value in sources.get(branch, ())] for branch in (short, deep))
    return max(own, default=0) < max(all_inputs, default=0)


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


def _layers_beside(layer: Node, other: Value, flow: Flow) -> list[Node]:
    """The layers by which `other` comes from this layer's input, if two or more are in a row and this is not one.

    Both searches end at the fork's depth, so a mask that every block reads is never taken for it.
    """
    depth = _level(layer, flow) - 1
    branch = search(other, "backward", stop=lambda node: _level(node, flow) < depth)
    if layer in branch:
        return []
    data = flow.calls[layer][0].data
    before = search(data, "backward", stop=lambda node: flow.is_layer(node) or _level(node, flow) < depth)
    forks = [data, *(value for node in before if not flow.is_layer(node) for value in node.inputs)]
    layers_since_fork = {value: 0 for value in forks if flow.depth.get(value) == depth}
    beside = []
    for node in sorted(branch, key=lambda node: node.index):
        counts = [layers_since_fork[value] for value in node.inputs if value in layers_since_fork]
        if counts:
            layers_since_fork.update(dict.fromkeys(node.outputs, max(counts) + flow.is_layer(node)))
            beside += [node] if flow.is_layer(node) else []
    return beside if layers_since_fork.get(other, 0) >= 2 else []
