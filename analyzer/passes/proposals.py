"""The heads that propose regions, for later layers to look at."""

from collections.abc import Iterator

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from ..ir.search import search
from .flow import Flow
from .pyramid import origin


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
        if node.op in ops.REGION_POOLS or (seen & pyramid_mask and origin(features, flow) in pyramid):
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
