"""What is kept of a matrix to recognise it later: one number for each row, and a count of its negative weights."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Keys = NDArray[np.int64]

_FACTOR_BITS = 18  # a row's sum of products is then exact in float64, in whatever order it is added up
_MIXER = 0x2545F4914F6CDD1D


class Digest(NamedTuple):
    keys: Keys  # equal for rows that are equal
    negatives: int  # no reordering or positive scale changes it, and almost any training does


def digest(bands: Iterable[Tensor], precision: torch.dtype) -> Digest:
    """Of rows as they are after rounding to `precision`."""
    keys, negatives = [], 0
    for band in bands:
        rounded = band.to("cpu", precision).contiguous()
        halves = rounded.view(torch.int16)
        first, second = (halves.double() @ _factors(halves.shape[1])).long().T
        keys.append(first * _MIXER + second + halves.shape[1])
        negatives += int(rounded.signbit().count_nonzero())
    return Digest(torch.cat(keys).numpy(), negatives)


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


@cache
def _factors(width: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(width).integers(1, 2**_FACTOR_BITS, (width, 2))).double()
