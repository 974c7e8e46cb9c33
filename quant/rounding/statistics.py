"""What GPTQ needs to know of a layer's input: how its channels correlate."""

from collections.abc import Iterator, Mapping
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor

from ..execution.interceptor import Call
from ..runtime.observers import not_finite
from ..runtime.quantization import PreparedLayer
from .feedback import Correlations
from .halves import halves_of
from .patches import patches, pool_over_kernel

MAX_STATISTICS_BYTES = 2 * 2**30  # at one time. A larger block takes several passes over the data.
MAX_WIDTH = 2**15  # a wider layer's statistics would take over 4 GiB, so it is only clipped

_ROWS_PER_PRODUCT = 1024
_BANDS = 4
# Tokens repeat, and those of one text share a subject. So this many tell only as much as one row drawn at random, as a
# convolution's patches are.
_TOKENS_PER_DRAW = 5
_MIN_PATCHES = 128  # of one image
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_CONV_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


def width_of(layer: PreparedLayer) -> int:
    """How many inputs one output reads, or 0 if the layer is not one product of its input and its stored weight."""
    place = layer.place
    if place.kind not in ("conv", "linear", "experts") or place.computed or len(place.weights) != 1:
        return 0
    [layout] = place.weights.values()
    return layout.width if layout.width <= MAX_WIDTH else 0


def source_of(layer: PreparedLayer) -> str:
    """Linear layers that read one tensor share their statistics."""
    return f"rows of {layer.input.point}" if layer.place.kind == "linear" and width_of(layer) else layer.name


def in_passes(widths: Mapping[str, int]) -> Iterator[list[str]]:
    """The sources, in as few groups as the memory for statistics allows. There is always one group."""
    group: list[str] = []
    for source, width in widths.items():
        if group and 4 * (width**2 + sum(widths[each] ** 2 for each in group)) > MAX_STATISTICS_BYTES:
            yield group
            group = []
        group.append(source)
    yield group


class CallRows:
    """The rows that one call multiplies by a weight, as [group, row, width]. Of a convolution's, a sample is taken."""

    def __init__(self, call: Call, channel_axis: int, width: int, seed: int) -> None:
        self._channel_axis, self._limit, self._seed = channel_axis, max(_MIN_PATCHES, width // 4), seed
        self._convolution: dict[str, Any] = {}
        if call.func in _CONVOLUTIONS:
            self._convolution = dict(zip(_CONV_ARGUMENTS, call.args, strict=False)) | call.kwargs

    def of_input(self, data: Tensor) -> Tensor:
        if self._convolution:
            return patches(data, self._convolution, self._limit, self._seed)
        return data.movedim(self._channel_axis, -1).reshape(1, -1, data.shape[self._channel_axis])

    def of_output(self, result: Tensor) -> Tensor:
        """What those same rows gave."""
        if not self._convolution:
            return result.reshape(1, -1, result.shape[-1])
        single = self._convolution["weight"].new_empty([1] * self._convolution["weight"].dim())
        return patches(
            result, {"weight": single, "groups": self._convolution.get("groups", 1)}, self._limit, self._seed
        )


class Moments:
    """The sum of x xᵀ over a layer's input rows, for each of its groups, and that of x with the layer's misses."""

    def __init__(self, layer: PreparedLayer) -> None:
        self.name, self.width = layer.name, width_of(layer)
        self._kernel_size = _kernel_size(layer)
        self.rows = 0
        self._sum: Tensor | None = None
        self._misses: Tensor | None = None  # [half, group, input, miss]
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        if not rows.numel() or rows.shape[2] != self.width:  # the latter is no product with whole rows of the weight
            return
        self.rows += rows.shape[1]
        self._waiting.append(rows.to(torch.float32, copy=True))
        if sum(each.shape[1] for each in self._waiting) >= _ROWS_PER_PRODUCT:
            self._multiply()

    def add_misses(self, rows: Tensor, misses: Tensor, sides: Tensor) -> None:
        """Of rows that are added too. `sides` has those of their batch's samples."""
        if not rows.numel() or rows.shape != (*misses.shape[:2], self.width):
            return
        if self._misses is None:
            self._misses = misses.new_zeros(2, len(rows), self.width, misses.shape[2])
        for total, numbers in zip(self._misses, halves_of(rows.shape[1], sides), strict=True):
            own = numbers.to(rows.device)
            total.baddbmm_(rows[:, own].float().mT, misses[:, own])

    def to(self, device: torch.device | str) -> "Moments":
        self._multiply()
        self._sum, self._misses = (None if each is None else each.to(device) for each in (self._sum, self._misses))
        return self

    def absorb(self, other: "Moments") -> None:
        """Takes over the other's sums. They must be in one place."""
        self.rows += other.rows
        self._sum, self._misses = _added(self._sum, other._sum), _added(self._misses, other._misses)
        other._sum = other._misses = None

    def correlations(self) -> Correlations | None:
        """None if no row came. The sum is used up."""
        self._multiply()
        if self._sum is None:
            return None
        if not self._sum.diagonal(0, 1, 2).isfinite().all():
            raise not_finite(self.name)
        band = ceil(self.width / _BANDS)
        for start in range(band, self.width, band):
            self._sum[:, start : start + band, :start] = self._sum[:, :start, start : start + band].mT
        moments = self._sum.div_(self.rows)
        if self._kernel_size is None:
            return Correlations(moments, self.rows / _TOKENS_PER_DRAW)
        return Correlations(moments, pool_over_kernel(moments, self._kernel_size, self.rows))

    def misses(self) -> Tensor | None:
        """As `Aim` takes them. None if no call could be compared with the float model's."""
        misses, self._misses = self._misses, None
        return None if misses is None else misses.div_(self.rows)

    def _multiply(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = torch.cat(self._waiting, 1), []
        if self._sum is None:
            self._sum = rows.new_zeros(len(rows), self.width, self.width)
        band = ceil(self.width / _BANDS)
        for start in range(0, self.width, band):  # the sum is symmetric, so little is computed below the diagonal
            self._sum[:, start : start + band, start:].baddbmm_(rows[..., start : start + band].mT, rows[..., start:])


def _kernel_size(layer: PreparedLayer) -> int | None:
    """How many places one output of a convolution reads."""
    [layout] = layer.place.weights.values()
    return prod(layout.shape[2:]) if layer.place.kind == "conv" else None


def _added(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first.add_(second)
