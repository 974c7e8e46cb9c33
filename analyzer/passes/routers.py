"""Mixtures of experts: routers, the experts that they choose from, and shared-expert gates."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..ir import ops
from ..ir.graph import Graph, Node, Slot, Value
from ..ir.search import search
from .flow import Flow
from .layers import Layer
from .siblings import original

Member = list[tuple[Slot, Value]]  # the matrices under one module


@dataclass
class Mixtures:
    roles: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # Layers that do the same job in each expert of a list, by name, with the weight of each.
    counterparts: list[Member] = field(default_factory=list)

    def stand_ins(self, ran: dict[str, Layer]) -> dict[str, str]:
        """For each expert layer that never ran, a counterpart that did."""
        found = {}
        for same_job in self.counterparts:
            names = [slot.layer for slot, _ in same_job]
            if sibling := next((name for name in names if name in ran), None):
                found.update({name: sibling for name in names if name not in ran})
        return found

    def share_alike(self, groups: list[list[str]], layers: dict[str, Layer]) -> list[list[str]]:
        """Repeats a group that lies inside one expert for all experts, and puts groups in layer order."""
        places = {
            slot.layer: (index, same_job) for same_job in self.counterparts for index, (slot, _) in enumerate(same_job)
        }
        found = {}
        for group in groups:
            copies = [group]
            if all(name in places for name in group) and len({places[name][0] for name in group}) == 1:
                copies = [[slot.layer for slot, _ in row] for row in zip(*(places[n][1] for n in group), strict=False)]
            found.update({copy[0]: copy for copy in copies})
        return [found[name] for name in layers if name in found]


def find_mixtures(graph: Graph, flow: Flow, layers: dict[str, Layer]) -> Mixtures:
    found = Mixtures()
    choices = list(_choices(graph, flow))
    if not choices:
        return found
    by_node = {call.node: layer for layer in layers.values() for call in layer.calls}
    families = _families(graph)
    for node, indices in choices:
        router = by_node[node]
        depth = flow.depth[node.output]
        steered = _steered(indices, depth, flow)
        near = _neighbours(node, depth, flow, by_node)
        stacks = [layer for layer in near if layer.kind == "experts" and _meets(layer, steered, flow)]
        banks = [
            family
            for family in families[router.channels]
            if _runs_side_by_side(family, layers, near) and _is_steered(family, layers, steered, flow)
        ]
        # Experts that are not alike are known only by the tokens that are picked out for them.
        picked = [
            call.node
            for layer in near
            for call in layer.calls
            if call.node in steered and flow.depth.get(call.data) == depth and layer.kind != "embedding"
        ]
        if not (stacks or banks or len({flow.calls[node][0].data for node in picked}) > 1):
            continue
        found.roles["router"].add(router.name)
        found.roles["expert_gate"].update(layer.name for layer in near if _is_gate(layer, router))
        for family in banks:
            found.counterparts += [list(same_job) for same_job in zip(*family, strict=True)]
    found.roles["expert"] = {slot.layer for same_job in found.counterparts for slot, _ in same_job}
    found.roles["expert"].update(name for name, layer in layers.items() if layer.kind == "experts")
    return found


def with_all_experts(layers: dict[str, Layer], counterparts: list[Member]) -> dict[str, Layer]:
    """Adds the experts that never ran, as copies of one that did.

    Which experts run is chance, so they are listed in the model's order and share their MACs evenly.
    """
    blocks: dict[str, list[Layer]] = {}
    for same_job in counterparts:
        ran = [layers[slot.layer] for slot, _ in same_job if slot.layer in layers]
        if not ran:
            continue
        macs = sum(layer.macs for layer in ran) // len(same_job)
        block = [
            replace(
                layers.get(slot.layer)
                or replace(ran[0], name=slot.layer, module=slot.module, weights={slot.name: weight}, calls=()),
                macs=macs,
            )
            for slot, weight in same_job
        ]
        blocks.update(dict.fromkeys((layer.name for layer in ran), block))
    return {each.name: each for name, layer in layers.items() for each in blocks.get(name, [layer])}


def _choices(graph: Graph, flow: Flow) -> Iterator[tuple[Node, list[Value]]]:
    """Each linear whose output channels are ranked, with the indices that the rankings give."""
    indices: dict[Node, list[Value]] = defaultdict(list)
    for node in graph.find(*ops.CHOICES):
        scores, position = ops.first_operand(node), ops.CHOICES[node.op]
        if not scores or not scores.shape or len(node.outputs) <= position or not flow.depth.get(scores):
            continue
        axis = node.args.get("dim")
        ranked = scores.shape[axis] if isinstance(axis, int) else scores.numel
        for layer in search(scores, "backward", target=flow.is_layer, first_match=True):
            call = flow.calls[layer][0]
            outputs = call.parameters[0].numel // max(1, (call.parameters[0].shape or ())[call.summed_axes[0]])
            if call.kind != "embedding" and outputs == ranked > 1:
                # A top-1 mask may be made from the best score instead of its index.
                indices[layer] += node.outputs
    yield from indices.items()


def _steered(indices: list[Value], depth: int, flow: Flow) -> set[Node]:
    """The ops that the choice reaches before any layer, as far as the depth of any expert."""
    deepest_expert = 4

    def too_far(node: Node) -> bool:
        return flow.is_layer(node) or any(flow.depth[out] > depth + deepest_expert for out in node.outputs)

    return set(search(indices, stop=too_far))


def _neighbours(router: Node, depth: int, flow: Flow, by_node: dict[Node, Layer]) -> list[Layer]:
    """The layers that read what the router reads, or what is made from it and the choice."""
    near = (
        by_node[node]
        for node, calls in flow.calls.items()
        if node is not router and calls[0].data in flow.depth and depth - 2 <= flow.depth[calls[0].data] <= depth
    )
    return list(dict.fromkeys(near))


def _meets(layer: Layer, steered: set[Node], flow: Flow) -> bool:
    """Whether the choice reaches the layer, or is applied to its result, or is acted on in Python."""
    nodes = [call.node for call in layer.calls]
    if not steered.isdisjoint(nodes) or any(node.op == ops.ESCAPE for node in steered):
        return True
    end = max((node.index for node in steered), default=0)
    return not steered.isdisjoint(search(nodes, stop=lambda node: node.index > end))


def _families(graph: Graph) -> dict[int, list[list[Member]]]:
    """Sets of sibling modules whose matrices have the same shapes, by the size of the set."""
    members: dict[str, Member] = defaultdict(list)
    for weight, slots in graph.parameters.items():
        if len(weight.shape or ()) > 1:
            path = slots[0].module
            while path:
                members[path].append((slots[0], weight))
                path = path.rpartition(".")[0]
    alike = defaultdict(list)
    for path, member in members.items():
        alike[path.rpartition(".")[0], tuple(weight.shape for _, weight in member)].append(member)
    by_size = defaultdict(list)
    for family in alike.values():
        by_size[len(family)].append(family)
    return by_size


def _entries(family: list[Member], layers: dict[str, Layer]) -> Iterator[Layer]:
    """The layer that each member starts with, for the members that ran."""
    for member in family:
        ran = [layers[slot.layer] for slot, _ in member if slot.layer in layers]
        if ran:
            yield min(ran, key=lambda layer: layer.calls[0].node.index)


def _runs_side_by_side(family: list[Member], layers: dict[str, Layer], near: list[Layer]) -> bool:
    entries = list(_entries(family, layers))
    if not entries or not set(entries) <= set(near):
        return False
    # Stacked blocks are alike too, but there one feeds the next.
    nodes = [layer.calls[0].node for layer in entries]
    end = max(node.index for node in nodes)
    return set(nodes).isdisjoint(search(nodes, stop=lambda node: node.index >= end))


def _is_steered(family: list[Member], layers: dict[str, Layer], steered: set[Node], flow: Flow) -> bool:
    return _meets(next(_entries(family, layers)), steered, flow)


def _is_gate(layer: Layer, router: Layer) -> bool:
    """One number per token, from the router's own input, that scales another branch."""
    call = layer.calls[0]
    if layer.channels != 1 or original(call.data) is not original(router.calls[0].data):
        return False
    merges = search(call.node, target=lambda node: len(node.inputs) > 1, first_match=True)
    return any(node.op == "mul" for node in merges)
