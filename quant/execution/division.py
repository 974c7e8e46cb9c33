"""Divides the data between calibration and the check, so that no sample is in both."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import nn

from analyzer.capture.inputs import Arguments, sample_count, tensors_in

from .padding import without_padding

ASIDE_EVERY = 3

_PIECES = 6

Takes = Callable[[Arguments], bool]  # whether the model runs on a batch: it may be written for one batch size


class Samples(NamedTuple):
    """GPTQ fits its data closely, so a model would look better than it is on the same data."""

    fit: list[Arguments]
    aside: list[Arguments]
    distinct: int  # how many different samples there are
    own_text: int = 0  # how many of those to fit on a language model has written itself


def divide(batches: Sequence[Arguments], model: nn.Module, takes: Takes, least_batches: int = 2) -> Samples:
    """Every third batch is set aside, and a repeat goes where its first did. Fewer than `least_batches` are cut up."""
    keys = [tuple(key for part in without_padding(batch, model) for key in _keys(part)) for batch in batches]
    distinct = dict(zip(keys, batches, strict=True))
    if len(distinct) < least_batches and (pieces := _in_pieces(list(distinct.values()), takes)):
        return divide(pieces, model, takes, 0)
    is_aside = {key: number % ASIDE_EVERY == 1 for number, key in enumerate(distinct)}
    fit = [batch for batch, key in zip(batches, keys, strict=True) if not is_aside[key]]
    seen = {sample for key in distinct if not is_aside[key] for sample in key}
    whole: list[Arguments] = []
    rests: list[Arguments] = []  # of batches that have some samples which calibration sees
    for key, batch in distinct.items():
        if is_aside[key] and seen.isdisjoint(key):
            whole.append(batch)
        elif is_aside[key]:
            rests += _unseen_rows(batch, model, seen)
    aside = whole + rests if rests and takes(rests[0]) else whole
    return Samples(fit, aside, len({sample for key in distinct for sample in key}))


def with_those_aside(samples: int) -> int:
    """How many samples to read, so that this many are left to calibrate on."""
    return samples + (samples + 1) // 2


def count(batches: Sequence[Arguments]) -> int:
    return sum(map(sample_count, batches))


def _keys(batch: Arguments) -> list[int]:
    """One for each sample."""
    samples = sample_count(batch)
    tensors = (each.detach().to_dense().cpu().contiguous() for each in tensors_in((batch.args, batch.kwargs)))
    rows = [each.view(samples, -1).view(torch.uint8).numpy() for each in tensors if each.numel()]
    return [hash(tuple(each[index].tobytes() for each in rows)) for index in range(samples)]


def _unseen_rows(batch: Arguments, model: nn.Module, seen: set[int]) -> Iterator[Arguments]:
    for part in without_padding(batch, model):
        if rows := [row for row, key in enumerate(_keys(part)) if key not in seen]:
            yield part if len(rows) == sample_count(part) else part.map(itemgetter(rows))


def _in_pieces(batches: Sequence[Arguments], takes: Takes) -> list[Arguments]:
    """Empty if the batches cannot be cut."""
    size, pieces = max(count(batches) // _PIECES, 1), []
    for batch in batches:
        if sample_count(batch) <= size:
            pieces.append(batch)
        else:
            starts = range(0, sample_count(batch), size)
            pieces += [batch.map(itemgetter(slice(start, start + size))) for start in starts]
    return pieces if len(pieces) > len(batches) and takes(pieces[0]) else []
