"""What every number format does: fit scales, round to codes, and pack both into its exact bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import import_module
from math import inf
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from .catalogue import FORMATS
from .grid import TINY, Grid
from .layout import Layout, bands

if TYPE_CHECKING:
    from ..plans.specs import WeightSpec

# What a format keeps beside its codes, by name. A tensor with two axes has a row for each row of weights, or one
# for them all.
Scales = dict[str, Tensor]

_ELEMENTS_IN_CACHE = 2**18  # a search passes over the same weights many times


class NumberFormat(ABC):
    """A code is the number that a weight rounds to, before scaling: -8 to 7 for int4, or 0, ±0.5 ... ±6 for FP4."""

    code_type = torch.int8  # holds every code exactly
    together = 1  # how many neighbours in a row are rounded as one
    error_power = 2.0  # a search brings down the weighted sum of this power of the errors
    has_free_scale = False  # whether `scales["scale"]` may be any float, so that training can move it

    def __init__(self, spec: "WeightSpec") -> None:
        self.spec = spec

    @abstractmethod
    def nearest(self, steps: Tensor) -> Tensor:
        """The code nearest to each number, as a float. `steps` may be overwritten."""

    def nearest_by(self, steps: Tensor, importance: Tensor) -> Tensor:
        """Where weights are rounded together, the more important ones get the smaller errors."""
        return self.nearest(steps)

    def ends(self) -> list[float]:
        """The least and the greatest code."""
        return self.nearest(torch.tensor([-inf, inf])).tolist()

    @abstractmethod
    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        """Scales for weights laid out as [row, group, weight].

        Without `importance` they just cover the weights. With it, a search weighs each error by its importance.
        `peak` is the largest magnitude in the whole tensor.
        """

    @abstractmethod
    def grid(self, scales: Scales) -> Grid:
        """In float32."""

    @abstractmethod
    def pack(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        """Tensors that together take the bytes that the plan counts."""

    @abstractmethod
    def unpack(self, packed: Mapping[str, Tensor], layout: Layout) -> tuple[Tensor, Scales]:
        """The codes and scales that were packed."""

    def fit(self, rows: Tensor, importance: Tensor | None = None, peak: Tensor | None = None) -> Scales:
        """Scales for a matrix. `importance` broadcasts over it. Layers that share a scale pass the same `peak`."""
        if peak is None:
            peak = peak_of(rows)
        weighing = None if importance is None else importance.expand_as(rows)
        whole = self.spec.granularity == "tensor"
        fitted = [
            self.fit_groups(
                self._grouped(rows[band]), None if weighing is None else self._grouped(weighing[band]), peak
            )
            for band in ([slice(None)] if whole else bands(rows, _ELEMENTS_IN_CACHE))
        ]
        return {
            name: torch.cat([each[name] for each in fitted]) if first.dim() > 1 else first
            for name, first in fitted[0].items()
        }

    def best(self, candidates: Iterable[Scales], groups: Tensor, importance: Tensor) -> Scales:
        """For each group, the candidate with the least error. Of equals, the first."""
        first, *others = candidates
        best, least = first, self._error(first, groups, importance)
        for candidate in others:
            error = self._error(candidate, groups, importance)
            best = {name: _chosen(error < least, candidate[name], kept) for name, kept in best.items()}
            least = least.minimum(error)
        return best

    def _error(self, scales: Scales, groups: Tensor, importance: Tensor) -> Tensor:
        grid = self.grid(scales).map(lambda each: each[..., None])
        gap = grid.values(self.nearest_by(grid.steps(groups), importance)).sub_(groups)
        return _POWERS[self.error_power](gap).mul_(importance).sum(2)

    def _grouped(self, rows: Tensor) -> Tensor:
        """A last group that is short is filled with zeros."""
        if self.spec.granularity == "tensor":
            return rows.float().reshape(1, 1, -1)
        width = rows.shape[1]
        size = min(self.spec.group_size or width, width)
        filled = functional.pad(rows.float(), (0, -width % size)) if width % size else rows.float()
        return filled.reshape(len(rows), -1, size)


# torch's general power is many times slower than these.
_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    2.0: lambda gap: gap.square_(),
    2.5: lambda gap: gap.abs().sqrt_().mul_(gap.square_()),
    3.0: lambda gap: gap.abs().mul_(gap.square_()),
}


@cache
def format_of(spec: "WeightSpec") -> NumberFormat:
    module, _, name = FORMATS[spec.format].implementation.rpartition(".")
    implementation: type[NumberFormat] = getattr(import_module(f".{module}", __package__), name)
    return implementation(spec)


def peak_of(weight: Tensor) -> Tensor:
    """The largest magnitude, without a copy of the weight."""
    low, high = torch.aminmax(weight)
    return high.maximum(-low).float()


def as_scale(scale: Tensor, scale_type: str) -> Tensor:
    """In the type that it is stored in, and never zero or infinite there."""
    dtype = getattr(torch, scale_type)
    limits = torch.finfo(dtype)
    least = max(TINY, limits.smallest_normal * limits.eps)
    return scale.abs().clamp(least, limits.max).copysign(scale).to(dtype)


def _chosen(is_better: Tensor, candidate: Tensor, kept: Tensor) -> Tensor:
    if kept.shape != is_better.shape:  # several groups share it
        return kept
    return torch.where(is_better, candidate.float(), kept.float()).to(kept.dtype)
