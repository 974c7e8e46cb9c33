"""Feature pyramids, and the heads that propose regions from them."""

from collections.abc import Iterator
from itertools import permutations

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from ..ir.search import reaches, search, upstream
from .flow import Flow


def find_pyramid(graph: Graph, flow: Flow) -> set[Node]:
    """The lateral and output convolutions around each `lateral(fine) + resize(coarse)`."""
    found: set[Node] = set()
    for resize in graph.find(*ops.RESIZES):
        for merge in _next(resize, flow):
            if merge.op != "add":
                continue
            for fine, coarse in permutations(flow.activations(merge), 2):
                lateral, top = _origin(fine, flow), _origin(coarse, flow)
                resized = resize.output in _chain(coarse, flow)
                if resized and lateral and top and _is_top_down(lateral, top, flow) and _is_native(fine, lateral, flow):
                    readers = _next(merge, flow) + (_next(top, flow) if flow.is_layer(top) else [])
                    found.update(node for node in (lateral, top, *readers) if _is_conv(node, flow))
    return found


def find_proposal_heads(graph: Graph, flow: Flow, pyramid: set[Node]) -> set[Node]:
    """The layers that decide where later layers look, and have no part in what they see there."""
    selections = list(_selections(graph, flow, pyramid))
    if not selections:
        return set()
    # Sets of layers are bit masks, so that all ancestries cost one sweep.
    bits = {node: 1 << position for position, node in enumerate(flow.calls)}
    ancestry: dict[Value, int] = {}
    for node in graph.nodes:
        mask = bits.get(node, 0)
        for value in node.inputs:
            mask |= ancestry.get(value, 0)
        ancestry.update(dict.fromkeys(node.outputs, mask))

    pyramid_mask = sum(bits[node] for node in pyramid)
    heads = 0
    for node, features, regions in selections:
        seen = ancestry.get(features, 0)
        # Plain indexing selects regions only if it is the pyramid's own features that it reads.
        if node.op in ops.REGION_POOLS or (seen & pyramid_mask and _origin(features, flow) in pyramid):
            heads |= ancestry.get(regions, 0) & ~seen
    later = set(search([node for node, _, _ in selections if node.op in ops.REGION_POOLS]))
    after_pyramid = set(search(pyramid)) - pyramid if pyramid else bits.keys()
    return {node for node in bits if bits[node] & heads and node in after_pyramid and node not in later}


def _selections(graph: Graph, flow: Flow, pyramid: set[Node]) -> Iterator[tuple[Node, Value, Value]]:
    """Each op that feeds a layer with a computed part of a tensor: (op, tensor, which part)."""
    for node in graph.find(*ops.REGION_POOLS, *((*ops.INDEXING, "grid_sampler") if pyramid else ())):
        features = ops.first_operand(node)
        regions = [value for value in node.inputs if value is not features and flow.depth.get(value)]
        if features and regions and search(node, target=flow.is_layer, first_match=True):
            yield from ((node, features, value) for value in regions)


def _chain(value: Value, flow: Flow) -> list[Value]:
    """Back to the last layer or merge. A scripted resize has one branch per rank, and any of them will do."""
    return list(upstream(value, lambda node: node.inputs[0] if _is_branch(node) else flow.sole_activation(node)))


def _is_branch(node: Node) -> bool:
    return node.op == ops.EITHER and bool(node.inputs)


def _origin(value: Value, flow: Flow) -> Node | None:
    """The layer or merge that a value last came from."""
    return _chain(value, flow)[-1].producer


def _next(node: Node, flow: Flow) -> list[Node]:
    """The layers and merges that a node's result meets first, at its own resolution."""
    return search(
        node,
        target=lambda after: flow.sole_activation(after) is None and not _is_branch(after),
        stop=lambda after: after.op in ops.RESIZES,
        first_match=True,
    )


def _is_conv(node: Node, flow: Flow) -> bool:
    return flow.is_layer(node) and flow.calls[node][0].kind == "conv"


def _is_native(fine: Value, lateral: Node, flow: Flow) -> bool:
    """False if the fine branch is enlarged too, as in a residual block that resizes on both branches."""
    steps = (value.producer for end in (fine, flow.calls[lateral][0].data) for value in _chain(end, flow))
    return not any(node and node.op in ops.RESIZES and node.output.numel > node.inputs[0].numel for node in steps)


def _is_top_down(lateral: Node, top: Node, flow: Flow) -> bool:
    """False for a plain skip connection, and for a residual block whose deeper branch is the fine one."""
    if not _is_conv(lateral, flow) or reaches(lateral, top):
        return False
    coarse = flow.calls[top][0].data if flow.is_layer(top) else top.output
    source = _chain(coarse, flow)[-1]
    return lateral not in search(source, stop=lambda node: node.index >= lateral.index)
