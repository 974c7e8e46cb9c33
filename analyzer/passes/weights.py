"""Follows parameters through transposes, slices and arithmetic to the op that uses them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir.graph import Node, Shape, Value


class Weight(NamedTuple):
    """A parameter of two or more dimensions, as it appears in some value."""

    parameter: Value
    axes: tuple[int | None, ...]  # for each axis of that value, the parameter's axis, if known

    @classmethod
    def stored(cls, parameter: Value) -> "Weight":
        return cls(parameter, tuple(range(len(parameter.shape or ()))))


def derived(node: Node, weights: Mapping[Value, Sequence[Weight]]) -> list[Weight]:
    """The weights in the outputs of a node that computes on weights alone."""
    operands = [value for value in node.inputs if value in weights]
    if node.op not in ("cat", "stack"):
        # The largest is the weight. The rest are gains, masks or low-rank updates.
        operands = [max(operands, key=lambda value: sum(w.parameter.numel for w in weights[value]))]
    found = {
        weight.parameter: Weight(weight.parameter, _moved(weight.axes, value.shape, node))
        for value in operands
        for weight in weights[value]
    }
    return list(found.values())


def _moved(axes: tuple[int | None, ...], before: Shape | None, node: Node) -> tuple[int | None, ...]:
    order = list(axes)
    numbers = [arg for arg in node.args.values() if isinstance(arg, int)]
    if node.op in ("t", "numpy_T"):
        order.reverse()
    elif node.op in ("transpose", "mT") and len(order) > 1:
        a, b = numbers if len(numbers) == 2 else (-2, -1)
        order[a], order[b] = order[b], order[a]
    elif node.op == "permute" and order:
        order = [axes[axis] for axis in node.args["dims"]]
    elif node.op == "movedim" and len(numbers) == 2 and order:
        order.insert(numbers[1] % len(axes), order.pop(numbers[0]))
    elif node.op in ("select", "unbind") and order:
        del order[node.args["dim"]]
    elif before is not None and node.output.shape is not None and len(node.output.shape) != len(before):
        return _aligned(axes, before, node.output.shape)
    return tuple(order)


def _aligned(axes: tuple[int | None, ...], before: Shape, after: Shape) -> tuple[int | None, ...]:
    """Pairs axes of equal size, from the end. Axes that were merged or split stay unknown."""
    left = list(zip(before, axes, strict=False))
    order: list[int | None] = []
    for size in reversed(after):
        while left and left[-1][0] == 1 != size:
            left.pop()
        if left and left[-1][0] == size:
            order.append(left.pop()[1])
        else:
            order.append(None)
    return tuple(reversed(order))
