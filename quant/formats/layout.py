"""Sees any stored weight as a matrix with one row for each output channel."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from torch import Tensor

_ELEMENTS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    summed_axes: tuple[int, ...]
    blocks: int = 1  # a grouped transposed convolution stacks its groups along a summed axis

    def rows(self, weight: Tensor) -> Tensor:
        return weight.reshape(self.blocked).permute(self.order).reshape(self.height, self.width)

    def stored(self, rows: Tensor) -> Tensor:
        order = self.order
        moved = rows.reshape([self.blocked[axis] for axis in order])
        return moved.permute([order.index(axis) for axis in range(len(order))]).reshape(self.shape)

    @property
    def width(self) -> int:
        return prod(self.blocked[axis + 1] for axis in self.summed_axes)

    @property
    def height(self) -> int:
        return prod(size for axis, size in enumerate(self.blocked) if axis - 1 not in self.summed_axes)

    @property
    def blocked(self) -> tuple[int, ...]:
        return self.blocks, self.shape[0] // self.blocks, *self.shape[1:]

    @property
    def order(self) -> list[int]:
        summed = [axis + 1 for axis in self.summed_axes]
        return [axis for axis in range(len(self.shape) + 1) if axis not in summed] + summed


def bands(rows: Tensor, elements: int = _ELEMENTS_AT_ONCE) -> Iterator[slice]:
    """Runs of rows that are small enough for their temporary copies not to matter."""
    step = max(1, elements // max(rows.shape[1], 1))
    return (slice(start, start + step) for start in range(0, max(len(rows), 1), step))
