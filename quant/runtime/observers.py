"""What calibration keeps of a tensor. Its size is fixed, and it does not depend on the order of the data."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from analyzer import QuantplanError

from ..plans.plan import Bounds

PERCENTILE = 99.99
_BINS = 2**16
_MSE_FRACTIONS = torch.logspace(0, -2.5, 81).tolist()


class Observer:
    """The extremes, and a histogram with one bin for each bfloat16 number.

    Those bins are under 1% wide at any magnitude and never move, so counts simply add up.
    """

    def __init__(self, keeps_histogram: bool = True) -> None:
        self._keeps_histogram = keeps_histogram
        self.low, self.high = inf, -inf
        self.counts: Tensor | None = None
        self.channel_peaks: Tensor | None = None  # the largest magnitude in each channel

    @property
    def has_data(self) -> bool:
        return self.low <= self.high

    def update(self, tensor: Tensor, name: str, channel_axis: int | None = None) -> None:
        values = tensor.detach().float()
        if not values.numel():
            return
        low, high = map(float, torch.aminmax(values))
        if not -inf < low <= high < inf:
            raise not_finite(name)
        self.low, self.high = min(self.low, low), max(self.high, high)
        if self._keeps_histogram:
            bins = (values.reshape(-1).view(torch.int32) >> 16).add_(_BINS // 2)
            counts = torch.bincount(bins, minlength=_BINS).cpu()
            self.counts = counts if self.counts is None else self.counts + counts
        if channel_axis is not None:
            peaks = values.movedim(channel_axis, -1).reshape(-1, values.shape[channel_axis]).abs().amax(0).cpu()
            known = self.channel_peaks
            self.channel_peaks = peaks if known is None or known.shape != peaks.shape else known.maximum(peaks)

    def range(self, method: str, bounds: Bounds, quantize: Callable[[Tensor, float, float], Tensor]) -> Bounds:
        """The range to cover. `quantize(values, low, high)` shows what a candidate would do."""
        low, high = (min(max(extreme, bounds[0]), bounds[1]) for extreme in (self.low, self.high))
        if method == "minmax":
            return low, high
        assert self.counts is not None
        bins = self.counts.nonzero()[:, 0]
        centres = ((bins - _BINS // 2 << 16) + 2**15).int().view(torch.float32)
        values, order = centres.clamp(low, high).sort()
        shares = self.counts[bins][order].double() / self.counts.sum()
        if method == "percentile":
            tail = 1 - PERCENTILE / 100
            ends = torch.searchsorted(shares.cumsum(0), torch.tensor([tail, 1 - tail], dtype=torch.float64))
            first, last = values[ends.clamp(max=len(values) - 1)].tolist()
            # A sparse tensor's percentiles may all be zero, and that range would erase it.
            return (first, last) if max(-first, last) > 1e-30 else (low, high)

        def error(ends: Bounds) -> float:
            return float((quantize(values, *ends) - values).double().square() @ shares)

        both = min(((low * share, high * share) for share in _MSE_FRACTIONS), key=error)
        return min([both, *((low * share, both[1]) for share in _MSE_FRACTIONS if low < 0)], key=error)


def not_finite(name: str) -> QuantplanError:
    place = f"the layer {name}" if name else "the model"
    return QuantplanError(f"NaN or infinity reached {place}. Check the data, and the layers before it.")
