"""Divides the data between the search and the final check."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from analyzer import QuantplanError, capture
from analyzer.capture.inputs import Arguments, tensors_in

from ..runtime.padding import without_padding

TRIAL_MACS = 32e9  # about 17 images for ResNet-18

_ASIDE_EVERY = 4
_PIECES = 16
_MIN_TRIAL_SAMPLES = 8
_TOKENS_PER_SAMPLE = 32  # so that one long text does for several short ones


@dataclass(frozen=True)
class Samples:
    search: list[Arguments]  # sets scales and rounding
    trial: list[Arguments]  # the part of it that each layer is tried on
    aside: list[Arguments]  # judges whole plans


def divide(batches: list[Arguments], model: nn.Module, macs_of_first: int) -> Samples:
    """Every fourth piece is kept aside. Trials get as many of the others as are cheap to run."""
    size = max(1, min(sum(map(count, batches)) // _PIECES, 4))
    cut = _cut(batches, size) if _runs(next(_cut(batches[:1], size)), model) else batches
    pieces = [part for piece in cut for part in without_padding(piece.for_model(model), model)]
    if len(pieces) < 2:
        raise QuantplanError("Tuning needs at least two samples, as it keeps some aside. Give more data.")
    step = min(_ASIDE_EVERY, len(pieces))
    search = [piece for index, piece in enumerate(pieces, 1) if index % step]
    macs_per_element = macs_of_first / max(_elements(batches[0]), 1)
    trial, macs, worth = [], 0.0, 0.0
    for index in sorted(range(len(search)), key=lambda index: index * 0.618034 % 1):  # spread over the data
        macs += macs_per_element * _elements(search[index])
        if macs > TRIAL_MACS and worth >= _MIN_TRIAL_SAMPLES:
            break
        trial.append(search[index])
        worth += _worth(search[index])
    return Samples(search, trial, pieces[step - 1 :: step])


def count(batch: Arguments) -> int:
    """How many samples it holds: 1 unless all of its tensors agree on it."""
    if any(isinstance(each, list | tuple) for each in (*batch.args, *batch.kwargs.values())):
        return 1
    sizes = {len(tensor) if tensor.dim() > 1 else -len(tensor.reshape(-1)) for tensor in _tensors(batch)}
    return max(*sizes, 1) if len({abs(size) for size in sizes}) == 1 else 1


def _tensors(batch: Arguments) -> list[Tensor]:
    return tensors_in((batch.args, batch.kwargs))


def _elements(batch: Arguments) -> int:
    return sum(tensor.numel() for tensor in _tensors(batch))


def _worth(piece: Arguments) -> float:
    first = _tensors(piece)[0]
    return max(count(piece), 0 if first.is_floating_point() else first.numel() / _TOKENS_PER_SAMPLE)


def _cut(batches: Iterable[Arguments], size: int) -> Iterator[Arguments]:
    for batch in batches:
        if count(batch) <= size:
            yield batch
        else:
            for start in range(0, count(batch), size):
                yield batch.map(lambda tensor, start=start: tensor[start : start + size])  # type: ignore[misc]


def _runs(piece: Arguments, model: nn.Module) -> bool:
    """A model may be written for one batch size."""
    try:
        capture(model, piece, "eager")
    except QuantplanError:
        return False
    return True
