"""Linears that stand apart from a model's blocks: those after the last block, and those that only select."""

from collections.abc import Collection

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from ..ir.search import search
from .flow import Flow
from .layers import Layer


def find_heads(graph: Graph, flow: Flow, layers: dict[str, Layer]) -> set[str]:
    """A block ends where a branch rejoins its stream, whatever op joins them."""
    joins = [node for node in graph.nodes if len({flow.depth[each] for each in flow.activations(node)} - {0}) > 1]
    return _linears_within(layers, set(search(joins)) - set(search(joins, "backward")))


def find_selectors(graph: Graph, layers: dict[str, Layer], last: Collection[str]) -> set[str]:
    """Those whose results reach the `last` layers only as the indices of a ranking."""
    indices = {index for node in graph.find(*ops.CHOICES) for index in node.outputs[ops.CHOICES[node.op] :]}
    if not indices:
        return set()
    ends = {call.node for name in last for call in layers[name].calls}
    return _linears_within(layers, _behind(graph, ends, set()) - _behind(graph, ends, indices))


def _behind(graph: Graph, ends: set[Node], barred: set[Value]) -> set[Node]:
    found = set(ends)
    for node in reversed(graph.nodes):
        if node in found:
            found.update(value.producer for value in node.inputs if value.producer and value not in barred)
    return found


def _linears_within(layers: dict[str, Layer], nodes: set[Node]) -> set[str]:
    linears = {name: layer for name, layer in layers.items() if layer.kind == "linear"}
    return {name for name, layer in linears.items() if all(call.node in nodes for call in layer.calls)}
