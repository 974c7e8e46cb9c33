"""Divides the data between calibration and the check. Tuning and applying divide it alike, and so can share work."""

from collections.abc import Sequence
from typing import NamedTuple

from analyzer.capture.inputs import Arguments, sample_count

ASIDE_EVERY = 3


class Samples(NamedTuple):
    """GPTQ fits its data closely, so a model would look better than it is on the same data."""

    fit: list[Arguments]
    aside: list[Arguments]


def divide(batches: Sequence[Arguments]) -> Samples:
    fit = [batch for index, batch in enumerate(batches) if index % ASIDE_EVERY != 1]
    return Samples(fit, list(batches[1::ASIDE_EVERY]))


def with_those_aside(samples: int) -> int:
    """How many samples to read, so that this many are left to calibrate on."""
    return samples + (samples + 1) // 2


def count(batches: Sequence[Arguments]) -> int:
    return sum(map(sample_count, batches))
