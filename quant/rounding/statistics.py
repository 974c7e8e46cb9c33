"""What GPTQ needs to know of a layer's input: how its channels correlate."""

import weakref
from collections.abc import Iterator, Mapping
from math import ceil, prod

import torch
from torch import Tensor
from torch.nn import functional

from ..execution.interceptor import Call
from ..runtime.observers import not_finite
from ..runtime.quantization import PreparedLayer
from .gptq import Feedback, feedback

MAX_STATISTICS_BYTES = 2 * 2**30  # at one time. A larger block takes several passes over the data.
MAX_WIDTH = 2**15  # a wider layer's statistics would take over 4 GiB, so it is only clipped

_ROWS_PER_PRODUCT = 1024
_BANDS = 4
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


class Moments:
    """The sum of x xᵀ over a layer's input rows, for each of its groups."""

    def __init__(self, name: str, width: int) -> None:
        self.name, self.width = name, width
        self.rows = 0
        self._sum: Tensor | None = None
        self._waiting: list[Tensor] = []
        self._latest: weakref.ref[Tensor] | None = None
        self._readers: set[str] = set()  # of the latest input

    def add(self, reader: str, data: Tensor, channel_axis: int, call: Call) -> None:
        """Layers that share an input add it once. A layer that comes again may find it overwritten."""
        if self._latest and self._latest() is data and reader not in self._readers:
            self._readers.add(reader)
            return
        self._latest, self._readers = weakref.ref(data), {reader}
        rows = self._rows_of(data, channel_axis, call)
        if rows.shape[2] != self.width:  # the call is no product with whole rows of the weight
            return
        self.rows += rows.shape[1]
        self._waiting.append(rows.to(torch.float32, copy=True))
        if sum(each.shape[1] for each in self._waiting) >= _ROWS_PER_PRODUCT:
            self._multiply()

    def _rows_of(self, data: Tensor, channel_axis: int, call: Call) -> Tensor:
        """[group, row, width]"""
        if call.func not in _CONVOLUTIONS:
            return data.movedim(channel_axis, -1).reshape(1, -1, data.shape[channel_axis])
        given = dict(zip(_CONV_ARGUMENTS, call.args, strict=False)) | call.kwargs
        return patches(data, given, max(_MIN_PATCHES, self.width // 4), torch.Generator().manual_seed(self.rows))

    def feedback(self) -> Feedback | None:
        """None if no row came. The sum is used up."""
        self._multiply()
        if self._sum is None:
            return None
        if not self._sum.diagonal(0, 1, 2).isfinite().all():
            raise not_finite(self.name)
        band = ceil(self.width / _BANDS)
        for start in range(band, self.width, band):
            self._sum[:, start : start + band, :start] = self._sum[:, :start, start : start + band].mT
        return feedback(self._sum.div_(self.rows), self.rows)

    def _multiply(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = torch.cat(self._waiting, 1), []
        if self._sum is None:
            self._sum = rows.new_zeros(len(rows), self.width, self.width)
        band = ceil(self.width / _BANDS)
        for start in range(0, self.width, band):  # the sum is symmetric, so little is computed below the diagonal
            self._sum[:, start : start + band, start:].baddbmm_(rows[..., start : start + band].mT, rows[..., start:])


def patches(data: Tensor, given: Mapping[str, object], limit: int, generator: torch.Generator) -> Tensor:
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
    chosen = torch.randperm(prod(places), generator=generator)[: limit * len(data)].to(data.device)
    return windows[torch.unravel_index(chosen, places)].reshape(len(chosen), groups, -1).transpose(0, 1)
