"""What GPTQ needs to know of a layer's input: how its channels correlate."""

from collections.abc import Iterator, Mapping
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..execution.interceptor import Call
from ..runtime.observers import not_finite
from ..runtime.quantization import PreparedLayer
from .feedback import Correlations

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
        self._rows_per_draw = 1 if layer.place.kind == "conv" else _TOKENS_PER_DRAW
        self.rows = self._calls = 0
        self._sum: Tensor | None = None
        self._misses: Tensor | None = None  # [half, group, input, miss]
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor, misses: Tensor | None = None) -> None:
        if not rows.numel() or rows.shape[2] != self.width:  # the latter is no product with whole rows of the weight
            return
        self.rows += rows.shape[1]
        self._waiting.append(rows := rows.to(torch.float32, copy=True))
        if misses is not None and misses.shape[:2] == rows.shape[:2]:
            self._add_misses(rows, misses)
        if sum(each.shape[1] for each in self._waiting) >= _ROWS_PER_PRODUCT:
            self._multiply()

    def to(self, device: torch.device | str) -> "Moments":
        self._multiply()
        self._sum, self._misses = (None if each is None else each.to(device) for each in (self._sum, self._misses))
        return self

    def absorb(self, other: "Moments") -> None:
        """Takes over the other's sums. They must be in one place."""
        self.rows += other.rows
        self._sum, self._misses = _added(self._sum, other._sum), _added(self._misses, other._misses)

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
        return Correlations(self._sum.div_(self.rows), self.rows / self._rows_per_draw)

    def misses(self) -> Tensor | None:
        """As `Aim` takes them. None if no call could be compared with the float model's."""
        misses, self._misses = self._misses, None
        return None if misses is None else misses.div_(self.rows)

    def _add_misses(self, rows: Tensor, misses: Tensor) -> None:
        if self._misses is None:
            self._misses = rows.new_zeros(2, len(rows), self.width, misses.shape[2])
        # The halves take turns at going first, so that lone rows reach both.
        for half, parts in enumerate(zip(rows.mT.chunk(2, 2), misses.chunk(2, 1), strict=True), self._calls):
            self._misses[half % 2].baddbmm_(*parts)
        self._calls += 1

    def _multiply(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = torch.cat(self._waiting, 1), []
        if self._sum is None:
            self._sum = rows.new_zeros(len(rows), self.width, self.width)
        band = ceil(self.width / _BANDS)
        for start in range(0, self.width, band):  # the sum is symmetric, so little is computed below the diagonal
            self._sum[:, start : start + band, start:].baddbmm_(rows[..., start : start + band].mT, rows[..., start:])


def _added(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first.add_(second)


def patches(data: Tensor, given: Mapping[str, object], limit: int, seed: int) -> Tensor:
    """[group, patch, width]: what a convolution's kernel meets, at up to `limit` places per sample."""
    weight, groups = given["weight"], given.get("groups", 1)
    assert isinstance(weight, Tensor) and isinstance(groups, int)
    kernel = weight.shape[2:]
    data = data if data.dim() == len(kernel) + 2 else data[None]

    def per_axis(name: str, default: int) -> list[int]:
        value = given.get(name, default)
        values = list(value) if isinstance(value, list | tuple) else [value if isinstance(value, int) else 0]
        return values * (len(kernel) // len(values))

    strides, dilations = per_axis("stride", 1), per_axis("dilation", 1)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    same = given.get("padding") == "same"
    margins = [
        ((span - 1) // 2, span // 2) if same else (pad, pad)
        for span, pad in zip(spans, per_axis("padding", 0), strict=True)
    ]
    windows = functional.pad(data, [side for pair in reversed(margins) for side in pair])
    for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True), 2):
        windows = windows.unfold(axis, span, stride)[..., ::dilation]
    windows = windows.movedim(1, len(kernel) + 1)
    places = windows.shape[: len(kernel) + 1]
    drawn = torch.randperm(prod(places), generator=torch.Generator().manual_seed(seed))[: limit * len(data)]
    chosen = drawn.sort().values.to(data.device)  # so that each half of the rows has samples of its own
    return windows[torch.unravel_index(chosen, places)].reshape(len(chosen), groups, -1).transpose(0, 1)
