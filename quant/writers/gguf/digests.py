"""What is kept of a matrix to recognise its rows later, though they were scaled or rounded another way."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Keys = NDArray[np.int64]
Floats = NDArray[np.float32]

_FACTOR_BITS = 26  # a row's sum of them is exact in float64, in whatever order it is added up
_MIXER = 0x2545F4914F6CDD1D
_PROJECTIONS = 3
# Shares of a row's length: by which sums of the same numbers differ, and by which two roundings to 16 bits do.
_EXACT, _ROUNDED = 1e-5, 0.01
_LEAST_HALF = 2.0**-24
_MOST_FACTORS = 8


class Digest(NamedTuple):
    keys: Keys  # of each row's signs, which no positive scale and no rounding changes
    marks: Floats  # each row's length, and then a few random projections of it
    negatives: int  # no reordering changes it either, and almost any training does


def digest(bands: Iterable[Tensor], precision: torch.dtype) -> Digest:
    """Of rows as they are after rounding to `precision`."""
    keys, marks, negatives = [], [], 0
    for band in bands:
        rows = band.to("cpu", precision).double()
        signs, (factors, directions) = rows.signbit(), _constants(rows.shape[1])
        first, second = (signs.double() @ factors).long().T
        keys.append(first * _MIXER + second + rows.shape[1])
        marks.append(torch.cat([rows.norm(dim=1, keepdim=True), rows @ directions], 1).float())
        negatives += int(signs.count_nonzero())
    return Digest(torch.cat(keys).numpy(), torch.cat(marks).numpy(), negatives)


def pair(wanted: Keys, offered: Keys) -> NDArray[np.intp]:
    """For each wanted key, the index of an equal one on offer, or -1. Repeats pair in order, and each is taken once."""
    if not len(offered):
        return np.full(len(wanted), -1)
    by_key = np.argsort(wanted, kind="stable")
    repeats = np.empty(len(wanted), np.intp)
    repeats[by_key] = np.arange(len(wanted)) - np.searchsorted(wanted[by_key], wanted[by_key])
    order = np.argsort(offered, kind="stable")
    places = np.searchsorted(offered[order], wanted) + repeats
    found = order[places.clip(max=len(order) - 1)]
    return np.where((places < len(order)) & (offered[found] == wanted), found, -1)


def factors_between(own: Floats, found: Floats, width: int) -> Floats:
    """From pairs of marks: what each row was multiplied by, or NaN if it is another row.

    A converter has a few factors for a matrix, each for many rows. Where most rows are equal to the bit, all must be.
    """
    factors = np.where((own[:, 0] == 0) & (found[:, 0] == 0), 1, np.nan).astype(np.float32)
    is_untried = own[:, 0] > 0
    ratios = found[:, 0] / np.where(is_untried, own[:, 0], 1)
    for _ in range(_MOST_FACTORS):
        if not is_untried.any():
            break
        middle = np.quantile(ratios[is_untried], 0.5, method="lower")
        is_near = is_untried & (abs(ratios - middle) <= _ROUNDED * middle)
        factor = float(np.median(ratios[is_near]))
        factor = 1.0 if abs(factor - 1) < _ROUNDED / 5 else factor
        underflow = 2 * _LEAST_HALF * width**0.5 * max(factor, 1)
        gaps = np.linalg.norm(found - factor * own, axis=1) / own.shape[1] ** 0.5
        is_exact = factor == 1 and np.median(gaps[is_near] - _EXACT * found[is_near, 0]) <= 0
        fits = np.isnan(factors) & (gaps <= (_EXACT if is_exact else _ROUNDED) * found[:, 0] + underflow)
        if factor == 1 or (factor > 0 and fits.sum() > 1):
            factors[fits] = factor
        is_untried &= ~(is_near | fits)
    return factors


@cache
def _constants(width: int) -> tuple[Tensor, Tensor]:
    random = np.random.default_rng(width)
    factors, directions = random.integers(1, 2**_FACTOR_BITS, (width, 2)), random.normal(size=(width, _PROJECTIONS))
    return torch.from_numpy(factors).double(), torch.from_numpy(directions)
