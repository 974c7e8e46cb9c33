"""Linears that stand apart from a model's blocks: those after the last block, and those that only select."""

from collections.abc import Collection

from ..ir import ops
from ..ir.graph import Graph, Node
from ..ir.search import search
from .flow import Flow
from .layers import Layer


def find_heads(graph: Graph, flow: Flow, layers: dict[str, Layer]) -> set[str]:
    """A block ends where a branch rejoins its stream, whatever op joins them."""
    joins = [node for node in graph.nodes if len({flow.depth[each] for each in flow.activations(node)} - {0}) > 1]
    return _linears_within(layers, set(search(joins)) - set(search(joins, "backward")))


def find_selectors(graph: Graph, layers: dict[str, Layer], last: Collection[str]) -> set[str]:
    """Those that feed a ranking, and that reach the `last` layers only through indices and masks."""
    if not (rankings := graph.find(*ops.CHOICES)):
        return set()
    ends = [call.node for name in last for call in layers[name].calls]
    giving_values = set(ends)
    for node in reversed(graph.nodes):
        if node in giving_values:
            giving_values.update(value.producer for value in node.inputs if value.producer and not value.is_integer)
    return _linears_within(layers, set(search(rankings, "backward")) & set(search(ends, "backward")) - giving_values)


def _linears_within(layers: dict[str, Layer], nodes: set[Node]) -> set[str]:
    linears = {name: layer for name, layer in layers.items() if layer.kind == "linear"}
    return {name for name, layer in linears.items() if all(call.node in nodes for call in layer.calls)}
