"""Follows one tensor's channels through the ops that only move its elements."""

import math
from functools import lru_cache
from typing import NamedTuple

from ..ir import ops
from ..ir.graph import Node, Shape, Value

_KEEP_POSITIONS = ops.COPIES | ops.names("expand broadcast_to repeat tile")


class Digit(NamedTuple):
    """Position `i` along `axis` adds `(i // inner) % size * step` to an element's channel."""

    axis: int  # from the end, so that broadcasting changes nothing
    inner: int
    size: int
    step: int


class Channels(NamedTuple):
    """Which of the original channels each element of a value belongs to."""

    digits: tuple[Digit, ...]
    first: int = 0

    @classmethod
    def along(cls, axis: int, size: int) -> "Channels":
        return cls((Digit(axis, 1, size, 1),) if size > 1 else ())

    @property
    def axes(self) -> set[int]:
        return {digit.axis for digit in self.digits}

    @property
    def size(self) -> int:
        return math.prod(digit.size for digit in self.digits)

    def listed(self, length: int) -> list[int]:
        """The channel at each position, where all digits lie on one axis of this length."""
        return [self.first + sum(i // d.inner % d.size * d.step for d in self.digits) for i in range(length)]


@lru_cache(maxsize=256)
def members(channels: Channels) -> frozenset[int]:
    found = [channels.first]
    for digit in channels.digits:
        found = [channel + i * digit.step for channel in found for i in range(digit.size)]
    return frozenset(found)


def moved(node: Node, source: Value, channels: Channels, position: int) -> Channels | None:
    """The channels of a node's output at this position, or None where they cannot be followed."""
    op, args = node.op, node.args
    before, after = source.shape, node.outputs[position].shape
    if not before or not after:
        return None
    if op in _KEEP_POSITIONS:
        return channels
    if op in ops.RESHAPES:
        return _reshaped(channels, before, after)
    if op in ops.PERMUTES:
        order = _order(node, len(before))
        return _relabelled(channels, order) if order else None
    if op == "index":
        spans = [len(i.shape or ()) if isinstance(i, Value) and i.dtype == "bool" else 1 for i in args["indices"]]
        return channels if all(axis + len(before) >= sum(spans) for axis in channels.axes) else None
    if op == "roll":
        return channels if args["dims"] and channels.axes.isdisjoint(from_end(args["dims"], before)) else None
    if not isinstance(args.get("dim"), int):
        return None
    (axis,) = from_end([args["dim"]], before)
    if op in ("select", "unbind"):
        index = args.get("index", position)
        return _selected(channels, axis, index % before[axis]) if isinstance(index, int) else None
    if axis not in channels.axes:
        return channels if all(before[other] == after[other] for other in channels.axes) else None
    if op == "repeat_interleave" and isinstance(args["repeats"], int):
        return stretched(channels, axis, args["repeats"])
    if op in ("slice", "narrow"):
        start, step = args["start"] or 0, args.get("step", 1)
    elif op in ops.SPLITS:
        start, step = sum((value.shape or before)[axis] for value in node.outputs[:position]), 1
    else:
        return None
    if not isinstance(start, int) or not isinstance(step, int):
        return None
    return _sliced(
        channels, axis, before[axis], max(start + before[axis], 0) if start < 0 else start, step, after[axis]
    )


def from_end(axes: list[int], shape: Shape) -> list[int]:
    return [axis % len(shape) - len(shape) for axis in axes]


def stretched(channels: Channels, axis: int, times: int) -> Channels:
    """After each position along an axis is repeated."""
    digits = tuple(d._replace(inner=d.inner * times) if d.axis == axis else d for d in channels.digits)
    return Channels(digits, channels.first)


def without_axes(channels: Channels, dropped: list[int]) -> Channels:
    digits = (d._replace(axis=d.axis + sum(axis > d.axis for axis in dropped)) for d in channels.digits)
    return Channels(tuple(digits), channels.first)


@lru_cache(maxsize=1024)  # a deep model repeats a few shapes
def _reshaped(channels: Channels, before: Shape, after: Shape) -> Channels | None:
    if 0 in before:  # an expert that got no tokens
        return channels if channels.axes <= {-1} and before[-1] == after[-1] else None
    runs: list[list[int]] = []  # [stride in memory, size, step], innermost first, with neighbours joined
    for stride, size, step in sorted((d.inner * _stride(before, d.axis), d.size, d.step) for d in channels.digits):
        if runs and (stride, step) == (runs[-1][0] * runs[-1][1], runs[-1][2] * runs[-1][1]):
            runs[-1][1] *= size
        else:
            runs.append([stride, size, step])
    digits = []
    for stride, size, step in runs:
        for axis in range(-1, -len(after) - 1, -1):
            low = _stride(after, axis)
            high = low * after[axis]
            if size > 1 and stride < high:
                part = min(size, high // stride)
                if stride % low or high % (stride * part) or size % part:
                    return None
                digits.append(Digit(axis, stride // low, part, step))
                stride, size, step = stride * part, size // part, step * part
    return Channels(tuple(sorted(digits)), channels.first)


def _stride(shape: Shape, axis: int) -> int:
    return math.prod(shape[len(shape) + axis + 1 :])


def _order(node: Node, rank: int) -> tuple[int, ...] | None:
    """For each axis of the result, the axis that it was."""
    order = list(range(rank))
    numbers = [arg for arg in node.args.values() if isinstance(arg, int)]
    if node.op == "permute":
        return tuple(axis % rank for axis in node.args["dims"])
    if node.op in ("t", "numpy_T"):
        order.reverse()
    elif node.op in ("transpose", "mT"):
        a, b = numbers or (-2, -1)
        order[a], order[b] = order[b], order[a]
    elif len(numbers) == 2:
        order.insert(numbers[1] % rank, order.pop(numbers[0]))
    else:
        return None
    return tuple(order)


@lru_cache(maxsize=1024)
def _relabelled(channels: Channels, order: tuple[int, ...]) -> Channels:
    digits = (d._replace(axis=order.index(d.axis + len(order)) - len(order)) for d in channels.digits)
    return Channels(tuple(sorted(digits)), channels.first)


def _selected(channels: Channels, axis: int, index: int) -> Channels:
    first = channels.first + sum(index // d.inner % d.size * d.step for d in channels.digits if d.axis == axis)
    return without_axes(Channels(tuple(d for d in channels.digits if d.axis != axis), first), [axis])


@lru_cache(maxsize=1024)
def _sliced(channels: Channels, axis: int, length: int, start: int, step: int, count: int) -> Channels | None:
    outer = max(digit for digit in channels.digits if digit.axis == axis)
    is_whole = outer.inner * outer.size == length and not (start % outer.inner or count % outer.inner)
    if not (count and is_whole and 1 in (step, outer.inner)):
        return None
    kept = outer._replace(size=count // outer.inner, step=outer.step * step)
    digits = (kept if digit is outer else digit for digit in channels.digits)
    return Channels(tuple(d for d in digits if d.size > 1), channels.first + start // outer.inner * outer.step)
