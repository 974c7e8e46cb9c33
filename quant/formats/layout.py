"""Sees any stored weight as a matrix with one row for each output channel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from torch import Tensor

_ELEMENTS_AT_ONCE = 2**22
_ELEMENTS_PER_LAUNCH = 2**24


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    summed_axes: tuple[int, ...]
    blocks: int = 1  # a grouped transposed convolution stacks its groups along a summed axis
    runs: tuple[int, ...] = ()  # for a file that has the columns in another order: that of so many equal runs of them

    def rows(self, weight: Tensor) -> Tensor:
        return self.in_order(weight.reshape(self.blocked).permute(self.order).reshape(self.height, self.width))

    def in_order(self, rows: Tensor) -> Tensor:
        """Rows whose columns are in the weight's order, with them in this layout's."""
        return _taken(rows, self.runs)

    def stored(self, rows: Tensor) -> Tensor:
        rows = _taken(rows, sorted(range(len(self.runs)), key=self.runs.__getitem__))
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


def _taken(rows: Tensor, runs: Sequence[int]) -> Tensor:
    return rows.unflatten(1, (len(runs), -1))[:, list(runs)].flatten(1) if runs else rows


def piece_size(tensor: Tensor, on_a_cpu: int) -> int:
    """How many elements to work on at once. A CPU wants them in its cache, and an accelerator pays for each launch."""
    return on_a_cpu if tensor.device.type == "cpu" else max(on_a_cpu, _ELEMENTS_PER_LAUNCH)


def bands(rows: Tensor, elements: int = _ELEMENTS_AT_ONCE) -> Iterator[slice]:
    """Runs of rows that are small enough for their temporary copies not to matter."""
    step = max(1, piece_size(rows, elements) // max(rows.shape[1], 1))
    return (slice(start, start + step) for start in range(0, max(len(rows), 1), step))
