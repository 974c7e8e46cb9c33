"""The best float scale, and minimum, for each group of weights.

Each trial rounds a group on one stretch of the codes. Least squares then gives the line that takes those codes
closest to the weights, and the trial whose line explains the most wins.
Weights and their importance are laid out as [weight, group], in which torch sums over a group fastest.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..grid import TINY

Nearest = Callable[[Tensor], Tensor]


def best_scale(weights: Tensor, importance: Tensor, nearest: Nearest, peak_codes: Iterable[float]) -> Tensor:
    """A trial puts the group's largest weight at one of `peak_codes`. The scale may be negative."""
    least, most = weights.amin(0), weights.amax(0)
    peak = torch.where(most > -least, most, least)
    shares = weights / torch.where(peak == 0, 1, peak)
    weighed = shares * importance
    overlaps, energies = [], []
    for code in peak_codes:
        codes = nearest(shares * code)
        overlaps.append((codes * weighed).sum(0))
        energies.append(codes.square_().mul_(importance).sum(0))
    slope, _ = _best_slope(overlaps, energies)
    return slope * peak


def best_scale_and_minimum(
    weights: Tensor, importance: Tensor, nearest: Nearest, spans: Iterable[tuple[float, float]]
) -> tuple[Tensor, Tensor]:
    """A trial puts the group's least and greatest weights at the two codes of a span."""
    least = weights.amin(0)
    reach = weights.amax(0) - least
    shares = (weights - least) / torch.where(reach == 0, 1, reach)
    importance = importance / importance.sum(0)
    middle = (shares * importance).sum(0)
    weighed = (shares - middle) * importance
    means, overlaps, energies = [], [], []
    for first, last in spans:
        codes = nearest((shares * (last - first)).add_(first))
        means.append((codes * importance).sum(0))
        codes -= means[-1]
        overlaps.append((codes * weighed).sum(0))
        energies.append(codes.square_().mul_(importance).sum(0))
    slope, trial = _best_slope(overlaps, energies)
    offset = middle - slope * torch.stack(means, 1).gather(1, trial)[:, 0]
    return slope * reach, least + offset * reach


def _best_slope(overlaps: list[Tensor], energies: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The slope of each group's best trial, and which trial that is."""
    overlap = torch.stack(overlaps, 1)
    slopes = overlap / torch.stack(energies, 1).clamp_(min=TINY)
    trial = (slopes * overlap).argmax(1, keepdim=True)
    return slopes.gather(1, trial)[:, 0], trial
