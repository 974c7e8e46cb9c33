"""Mixes a language model's own text into the user's, so that the result does not fit one subject alone."""

from collections.abc import Callable, Sequence
from math import ceil
from statistics import median_low
from typing import Any

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments

from ...execution.batches import Batches
from ...execution.division import count
from ..models.source import Source
from .own_text import can_write_text
from .samples import spread
from .tokens import are_text_alone, tokens_of

USUAL_SHARE = 1 / 3

_SHORTEST = 16  # tokens of a sample that the model writes

Write = Callable[[int, int], list[Any]]  # gives batches of so many samples, of this length


def check_share(share: float | None, has_data: bool) -> None:
    if share is not None and not has_data:
        raise QuantplanError("--own-text is the share of the model's text beside yours. Add --data, or drop it.")
    if share is not None and not 0 <= share < 1:
        raise QuantplanError(f"--own-text is a share from 0 to under 1, not {share:g}. For 1, drop it and --data.")


def can_mix(source: Source, batches: Sequence[Arguments]) -> bool:
    return can_write_text(source) and are_text_alone(source.model, batches)


def mixed(
    source: Source, given: Sequence[Arguments], share: float, samples: int, write: Write
) -> tuple[list[Arguments], int]:
    """`samples` at most, evenly mixed, and how many of those are the model's. They are as long as the others."""
    room = max(1, round((1 - share) * samples * len(given) / count(given)))
    kept = spread(given, room)
    if (wanted := min(ceil(count(kept) * share / (1 - share)), samples - count(kept))) < 1:
        return list(given), 0
    length = median_low(tokens_of(source.model, batch).shape[-1] for batch in kept)
    own = list(Batches(write(wanted, max(length, _SHORTEST))))
    placed = [((at + 0.5) / len(each), batch) for each in (kept, own) for at, batch in enumerate(each)]
    return [batch for _, batch in sorted(placed, key=lambda each: each[0])], count(own)
