"""The layers that write to a residual stream, and those whose rows follow a choice of the model's own."""

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from ..ir.search import upstream
from .flow import Flow

_SAME_ORDER = ops.COPIES | ops.RESHAPES | ops.DROPOUTS


def find_stream_writers(graph: Graph, flow: Flow) -> set[Node]:
    """Layers whose output is only added, as it is, to a shallower activation. No other sum of its size comes first."""
    writers = set()
    for add in graph.find("add"):
        if not _sums_alike(add, flow) or add.args.get("alpha", 1) != 1:
            continue
        stream, branch = sorted(flow.activations(add), key=flow.depth.__getitem__)
        way = list(upstream(branch, lambda node: ops.first_operand(node) if node.op in _SAME_ORDER else None))
        layer = way[-1].producer
        if not (layer and flow.is_layer(layer) and flow.depth[stream] < flow.depth[branch]):
            continue
        between = (node for node in graph.nodes[layer.index : add.index] if node.op == "add")
        if all(map(_has_one_reader, way)) and not any(node.output.numel == branch.numel for node in between):
            writers.add(layer)
    return writers


def find_choosing_layers(graph: Graph, flow: Flow) -> set[Node]:
    """Layers that read rows which earlier layers have picked or ordered, as experts and a detector's second stage do.

    The rows are back in their places where they are added to an activation that never left them.
    """
    chosen: set[Value] = set()
    for node in graph.nodes:
        operands = flow.activations(node)
        if node.op == "add" and _sums_alike(node, flow):
            follows = chosen.issuperset(operands)
        else:
            follows = not chosen.isdisjoint(operands) or _chooses(node, operands, flow)
        if follows:
            chosen.update(node.outputs)
    return {node for node, calls in flow.calls.items() if any(call.data in chosen for call in calls)}


def _sums_alike(add: Node, flow: Flow) -> bool:
    return [value.shape for value in flow.activations(add)] == [add.output.shape] * 2


def _has_one_reader(value: Value) -> bool:
    return sum(ops.SHAPE_ONLY.get(node.op) != "self" for node in value.users) == 1


def _chooses(node: Node, operands: list[Value], flow: Flow) -> bool:
    """Whether it makes indices from what layers have computed, or picks by a mask that they have."""
    computed = [value for value in operands if flow.depth[value]]
    if node.op in ops.INDEXING and any(value.dtype == "bool" for value in computed):
        return True
    gives_indices = any(value.is_integer and value.dtype != "bool" and value.shape for value in node.outputs)
    return bool(computed) and gives_indices and (node.op not in ops.CHOICES or _indices_are_read(node))


def _indices_are_read(node: Node) -> bool:
    """A maximum that only pools has indices too. Sorted values are in another order whether or not they are read."""
    return node.op != "max" or bool(node.outputs[-1].users)
