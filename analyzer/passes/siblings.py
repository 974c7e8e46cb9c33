"""Layers that read one tensor, and so can share an input quantizer."""

from collections import defaultdict
from collections.abc import Hashable

from ..ir import ops
from ..ir.graph import Node, Value
from ..ir.search import upstream
from .layers import Layer


def find_shared_inputs(layers: dict[str, Layer]) -> list[list[str]]:
    """A layer that is called several times joins a group only if it shares every one of its inputs."""
    readers = defaultdict(list)
    for name, layer in layers.items():
        if layer.calls and layer.kind != "embedding":
            readers[frozenset((_identity(call.data), call.channel_axis) for call in layer.calls)].append(name)
    return [names for names in readers.values() if len(names) > 1]


def _identity(value: Value) -> Hashable:
    """Two layers that each change one tensor's layout in the same way still read one tensor."""
    node = original(value).producer
    if node and node.op == "permute":
        return original(node.inputs[0]), tuple(node.args["dims"])
    return original(value)


def original(value: Value) -> Value:
    """The same rows of numbers, before any cast or regrouping of the leading axes."""
    return list(upstream(value, _same_rows))[-1]


def _same_rows(node: Node) -> Value | None:
    source = ops.first_operand(node)
    if source is None or not (node.op in ops.COPIES or node.op in ops.RESHAPES or node.op == "slice"):
        return None
    before, after = source, node.output
    same = before.shape and after.shape and before.shape[-1] == after.shape[-1] and before.numel == after.numel
    return source if same and before.is_integer == after.is_integer else None
