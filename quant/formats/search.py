"""The best float scale, and minimum, for each group of weights.

Each trial rounds a group on one stretch of the codes. Least squares then gives the line that takes those codes
closest to the weights, and the trial whose line explains the most wins.
Weights and their importance are laid out as [weight, group], in which torch sums over a group fastest.
"""

from collections.abc import Callable, Iterable
from itertools import product

import torch
from torch import Tensor

from .grid import TINY

Nearest = Callable[[Tensor], Tensor]

# Inputs that were silent in calibration may not be so later. So no weight counts for less than these shares of the most
# important one in its group and in its row.
_LEAST_IN_GROUP, _LEAST_IN_ROW = 1e-3, 1e-8
_INSETS = (0, -0.3, 0.3, -0.6, 0.6)  # in codes, at 4 bits


def floored(importance: Tensor | None, groups: Tensor) -> Tensor:
    """Both are laid out as [row, group, weight]."""
    if importance is None:
        return torch.ones_like(groups)
    greatest = importance.amax((1, 2), keepdim=True).clamp(min=torch.finfo().tiny)
    shares = (importance / greatest).clamp_(min=_LEAST_IN_ROW)
    return shares.maximum(_LEAST_IN_GROUP * shares.amax(2, keepdim=True))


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


def best_scale_and_minimum(weights: Tensor, importance: Tensor, nearest: Nearest, high: int) -> tuple[Tensor, Tensor]:
    """For codes from 0 to `high`. A trial puts the group's least and greatest weights near those two."""
    insets = [inset * (high / 15) ** 0.25 for inset in _INSETS]
    least = weights.amin(0)
    reach = weights.amax(0) - least
    shares = (weights - least) / torch.where(reach == 0, 1, reach)
    importance = importance / importance.sum(0)
    middle = (shares * importance).sum(0)
    weighed = (shares - middle) * importance
    means, overlaps, energies = [], [], []
    for first, last in product(insets, (high - inset for inset in insets)):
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
