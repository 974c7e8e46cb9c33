"""Divides the data among rounding, trials and the final check."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, sample_count, tensors_in

from ..runtime.calibration import runs, unpadded
from ..runtime.quantization import Quantization

TRIAL_MACS = 32e9  # about 17 images for ResNet-18

_ASIDE_EVERY = 4
_PIECES = 16
_PIECE_SIZE = 4
_MIN_TRIAL_SAMPLES = 8
_TOKENS_PER_SAMPLE = 32  # so that one long text does for several short ones


@dataclass(frozen=True)
class Samples:
    """GPTQ fits its data closely, so a wide layer would look harmless if it were tried on the same data."""

    fit: list[Arguments]  # sets scales and rounding
    trial: list[Arguments]  # each layer is tried on it
    aside: list[Arguments]  # judges whole plans


def divide(batches: list[Arguments], quantization: Quantization, macs_of_first: int) -> Samples:
    """Every fourth piece is kept aside. Trials get up to a third of the others, as far as those are cheap to run."""
    size = max(1, min(sum(map(sample_count, batches)) // _PIECES, _PIECE_SIZE))
    cut = _cut(batches, size) if runs(quantization, next(_cut(batches[:1], size))) else batches
    pieces = list(unpadded(quantization, cut))
    if len(pieces) < 2:
        raise QuantplanError("Tuning needs at least two samples, as it keeps some aside. Give more data.")
    step = min(_ASIDE_EVERY, len(pieces))
    search = [piece for index, piece in enumerate(pieces, 1) if index % step]
    macs_per_element = macs_of_first / max(_elements(batches[0]), 1)
    tried, macs, worth = set(), 0.0, 0.0
    for index in sorted(range(1, len(search), 3), key=lambda index: index * 0.206 % 1):  # in a scattered order
        macs += macs_per_element * _elements(search[index])
        if macs > TRIAL_MACS and worth >= _MIN_TRIAL_SAMPLES:
            break
        tried.add(index)
        worth += _worth(search[index])
    fit = [piece for index, piece in enumerate(search) if index not in tried]
    parts = fit, [search[index] for index in sorted(tried)] or fit, pieces[step - 1 :: step]
    return Samples(*(_stacked_images(part, quantization) for part in parts))


def _tensors(batch: Arguments) -> list[Tensor]:
    return tensors_in((batch.args, batch.kwargs))


def _elements(batch: Arguments) -> int:
    return sum(tensor.numel() for tensor in _tensors(batch))


def _worth(piece: Arguments) -> float:
    first = _tensors(piece)[0]
    return max(sample_count(piece), 0 if first.is_floating_point() else first.numel() / _TOKENS_PER_SAMPLE)


def _cut(batches: Iterable[Arguments], size: int) -> Iterator[Arguments]:
    for batch in batches:
        if sample_count(batch) <= size:
            yield batch
        else:
            for start in range(0, sample_count(batch), size):
                yield batch.map(lambda tensor, start=start: tensor[start : start + size])  # type: ignore[misc]


def _stacked_images(pieces: list[Arguments], quantization: Quantization) -> list[Arguments]:
    """A few at a time and with channels last, convolutions take about half as long."""
    images = [tensor for piece in pieces for tensor in _tensors(piece)]
    if len(images) != len(pieces) or {(each.dim(), each.shape[1:]) for each in images} != {(4, images[0].shape[1:])}:
        return pieces
    stacks = (each.contiguous(memory_format=torch.channels_last) for each in torch.cat(images).split(_PIECE_SIZE))
    stacked = [pieces[0].map(lambda _, stack=stack: stack) for stack in stacks]  # type: ignore[misc]
    return stacked if runs(quantization, stacked[0]) and runs(quantization, stacked[-1]) else pieces
