"""Inputs that are ready for the model: from a file of arrays, or from the user's own function."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from analyzer import QuantplanError
from analyzer.capture.inputs import map_tensors, tensors_in, without_labels
from analyzer.errors import brief

from ..factories import call_factory
from ..models.examples import taken_by
from ..models.source import Source
from .samples import batches_like, example_tensors, lacking, spread

MAX_BYTES = 8 * 2**30


def read_arrays(path: Path, source: Source, samples: int) -> list[Any]:
    """One array per input, with the samples along its first axis."""
    wanted = example_tensors(source)
    arrays = _by_input(_load(path), source, path)
    wanted = arrays | wanted
    for name, array in arrays.items():
        example = wanted[name]
        if array.ndim not in (example.ndim, example.ndim + 1) or not array.numel():
            shape = "x".join(map(str, example.shape[1:]))
            raise QuantplanError(f"{path}: {name} has shape {tuple(array.shape)}. Store N samples as Nx{shape}.")
        if array.is_floating_point() and not example.is_floating_point() and not array.equal(array.round()):
            raise QuantplanError(f"{path}: {name} holds fractions, but the model reads integers there. Check the file.")
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        raise QuantplanError(f"{path} has unequal numbers of samples: {counts}. Store as many for each input.")
    rows = [
        {
            name: (array[row] if array.ndim > wanted[name].ndim else array[row, None]).clone()
            for name, array in arrays.items()
        }
        for row in spread(range(min(counts.values())), samples)
    ]
    return batches_like(source, rows, path)


def read_factory(name: str, source: Source, samples: int) -> list[Any]:
    """The first batches that a function gives. Labels that come with them are dropped."""
    made = call_factory(name)
    if isinstance(made, Tensor | Mapping):
        made = [made]
    if not isinstance(made, Iterable) or isinstance(made, str | bytes):
        raise QuantplanError(f"{name}() returned a {type(made).__name__}. Return a list or a DataLoader of inputs.")
    batches, count = [], 0
    for batch in _guarded(made, name):
        batches.append(map_tensors(_inputs_of(batch, source.example), Tensor.clone))  # it may refill one tensor
        if not (tensors := tensors_in(batches[-1])):
            raise QuantplanError(f"{name}() gave a {type(batch).__name__} with no tensor. Give the model's inputs.")
        count += len(tensors[0]) if tensors[0].ndim else 1
        if count >= samples:
            break
    if not batches:
        raise QuantplanError(f"{name}() gave no batches. Return at least one.")
    return batches


def _load(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with np.load(path, allow_pickle=False) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
            arrays = {name: archive[name] for name in archive.files}
        return {name: torch.from_numpy(array) for name, array in arrays.items() if array.dtype.kind in "biuf"}
    except Exception as error:
        raise QuantplanError(f"Cannot read {path} ({brief(error)}). Store plain arrays of numbers in it.") from error


def _by_input(arrays: dict[str, Tensor], source: Source, path: Path) -> dict[str, Tensor]:
    wanted = example_tensors(source)
    if not lacking(source, arrays):
        return {name: arrays[name] for name in wanted if name in arrays} | taken_by(source.model, arrays)
    if list(arrays) == [f"arr_{index}" for index in range(len(arrays))]:  # saved by position
        by_position = dict(zip(wanted, arrays.values(), strict=False))
        if len(arrays) <= len(wanted) and not lacking(source, by_position):
            return by_position
    name, example = next(iter(wanted.items()))
    fitting = [array for array in arrays.values() if array.ndim >= example.ndim or len(arrays) == 1]
    if (
        len(fitting) == 1
        and (len(wanted) == 1 or example.is_floating_point())
        and not lacking(source, {name: fitting[0]})
    ):
        return {name: fitting[0]}
    held = ", ".join(arrays) or "no arrays"
    raise QuantplanError(f"{path} holds {held}, but the model reads {', '.join(wanted)}. Name the arrays so.")


def _guarded(batches: Iterable[Any], name: str) -> Iterator[Any]:
    try:
        yield from batches
    except Exception as error:
        raise QuantplanError(f"Reading the batches of {name}() failed with {brief(error)}. Fix it.") from error


def _inputs_of(batch: Any, example: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key not in ("label", "labels")}
    if not isinstance(batch, list | tuple):
        return batch
    if type(example) is tuple:
        return tuple(batch[: len(example)])
    return _inputs_of(without_labels(batch), example) if batch else batch
