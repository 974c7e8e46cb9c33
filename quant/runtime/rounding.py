"""Carries out `rounding: gptq`: gathers each layer's input statistics, and rounds its weight by them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..progress import track
from .gptq import Feedback, feedback, round_weight
from .quantization import PreparedLayer, Quantization
from .quantizers import WeightQuantizer
from .runners import Float, Runner
from .sharding import gathered, rank, ranks

MAX_STATISTICS_BYTES = 2 * 2**30  # at one time. A larger model takes several passes over the data.
MAX_WIDTH = 2**15  # a wider layer's statistics would take over 4 GiB, so it is only clipped

_ROWS_PER_PRODUCT = 1024
_BANDS = 4
_MIN_PATCHES = 128  # of one image
_CONV_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


class Rounding:
    """Each rank sees all the data, but only its own layers. `run` shows the data to a runner."""

    def __init__(self, quantization: Quantization, run: Callable[[Runner], Any]) -> None:
        self.quantization, self._run = quantization, run
        self._done: set[WeightQuantizer] = set()
        self._known: dict[str, Feedback | None] = {}  # from the last pass, for other settings of the same layers

    def round(self) -> None:
        """Rounds every weight that asks for it and has not been rounded yet."""
        layers = self.quantization.layers.values()
        sources = {source: index for index, source in enumerate(dict.fromkeys(map(_source, layers)))}
        jobs: dict[WeightQuantizer, tuple[PreparedLayer, Tensor]] = {}
        for layer in sorted(layers, key=lambda layer: not _width(layer)):  # a tied weight goes by its product
            for name, quantizer in layer.weights.items():
                if quantizer.spec.rounding == "gptq" and quantizer not in self._done:
                    jobs.setdefault(quantizer, (layer, self.quantization.parameter_of(name)))
        if not jobs:
            return
        own = defaultdict(list)
        for index, (quantizer, (layer, weight)) in enumerate(jobs.items()):
            if sources[_source(layer)] % ranks() == rank():
                own[_source(layer)].append((index, quantizer, weight))
        widths = {_source(layer): _width(layer) for layer, _ in jobs.values() if _source(layer) in own}

        def work() -> dict[int, tuple[Tensor, Tensor]]:
            results = {}
            for sized in _passes(widths):
                if not sized.keys() <= self._known.keys():
                    self._gather(sized)
                for source in track(sized, "Rounding weights", len(sized)):
                    for index, quantizer, weight in own[source]:
                        round_weight(quantizer, weight, self._known[source])
                        if ranks() > 1:
                            results[index] = _chosen(quantizer, weight)
            return results

        listed = list(jobs.items())
        for sender, results in enumerate(gathered(work)):
            for index, (scale, codes) in results.items() if sender != rank() else ():
                quantizer, (_, weight) = listed[index]
                quantizer.set_scale(scale)
                quantizer.set_codes(weight, codes.float())
        self._done |= set(jobs)

    def _gather(self, widths: dict[str, int]) -> None:
        self._known = dict.fromkeys(widths)
        runner = _Gathering(self.quantization, {source: _Moments() for source, width in widths.items() if width})
        if runner.moments:
            self._run(runner)
        for source in track(list(runner.moments), "Factoring statistics", len(runner.moments)):
            self._known[source] = runner.moments.pop(source).feedback()


@torch.no_grad()
def _chosen(quantizer: WeightQuantizer, weight: Tensor) -> tuple[Tensor, Tensor]:
    return quantizer.scale.cpu(), quantizer.codes(weight).to("cpu", torch.bfloat16)  # which holds any code exactly


def _source(layer: PreparedLayer) -> str:
    """Linear layers that read one tensor share their statistics."""
    return f"rows of {layer.input.point}" if layer.place.kind == "linear" and _width(layer) else layer.name


def _width(layer: PreparedLayer) -> int:
    """How many inputs one output reads, or 0 if the layer is not one product of its input and its stored weight."""
    place = layer.place
    if place.kind not in ("conv", "linear", "experts") or place.computed or len(place.weights) != 1:
        return 0
    [layout] = place.weights.values()
    width = prod(layout.shape[axis] for axis in layout.summed_axes)
    return width if width <= MAX_WIDTH else 0


def _passes(widths: dict[str, int]) -> Iterator[dict[str, int]]:
    sized: dict[str, int] = {}
    for source, width in widths.items():
        if sized and 4 * sum(each**2 for each in (width, *sized.values())) > MAX_STATISTICS_BYTES:
            yield sized
            sized = {}
        sized[source] = width
    yield sized


class _Moments:
    """The sum of x xᵀ over a layer's input rows, for each of its groups."""

    def __init__(self) -> None:
        self.rows = 0
        self.generator = torch.Generator().manual_seed(0)
        self._sum: Tensor | None = None
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self.rows += rows.shape[1]
        self._waiting.append(rows.to(torch.float32, copy=True))
        if sum(each.shape[1] for each in self._waiting) >= _ROWS_PER_PRODUCT:
            self._multiply()

    def feedback(self) -> Feedback | None:
        self._multiply()
        if self._sum is None or not self.rows or not self._sum.diagonal(0, 1, 2).isfinite().all():
            return None
        upper = self._sum.div_(self.rows).triu_()
        return feedback(upper.add_(upper.triu(1).mT), self.rows)

    def _multiply(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = torch.cat(self._waiting, 1), []
        groups, _, width = rows.shape
        if self._sum is None:
            self._sum = rows.new_zeros(groups, width, width)
        band = -(-width // _BANDS)
        for start in range(0, width, band):  # the sum is symmetric, so little is computed below the diagonal
            self._sum[:, start : start + band, start:].baddbmm_(rows[..., start : start + band].mT, rows[..., start:])


class _Gathering(Float):
    def __init__(self, quantization: Quantization, moments: dict[str, _Moments]) -> None:
        super().__init__(quantization)
        self.sees_outputs, self.moments = False, moments
        self._last: tuple[str, Tensor | None] = "", None  # layers that share an input come in a row

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, func: Any, args: Any, kwargs: Any) -> Any:
        source, width = _source(layer), _width(layer)
        if (moments := self.moments.get(source)) and (self._last[0] != source or self._last[1] is not data):
            self._last = source, data
            if func in (torch.conv1d, torch.conv2d, torch.conv3d):
                given = dict(zip(_CONV_ARGUMENTS, args, strict=False)) | kwargs
                rows = _patches(data, given, max(_MIN_PATCHES, width // 4), moments.generator)
            else:
                rows = data.movedim(channel_axis, -1).reshape(1, -1, data.shape[channel_axis])
            if rows.shape[2] == width:
                moments.add(rows)
        return func(*args, **kwargs)


def _patches(data: Tensor, given: dict[str, Any], limit: int, generator: torch.Generator) -> Tensor:
    """[group, patch, width]: what a convolution's kernel meets, at up to `limit` places per sample."""
    kernel = given["weight"].shape[2:]
    data = data if data.dim() == len(kernel) + 2 else data[None]

    def per_axis(name: str, default: int) -> list[int]:
        value = given.get(name, default)
        values = [0] if isinstance(value, str) else [value] if isinstance(value, int) else list(value)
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
    patches = windows[torch.unravel_index(chosen, places)]
    return patches.reshape(len(chosen), given.get("groups", 1), -1).transpose(0, 1)
