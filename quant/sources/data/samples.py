"""What the readers of DATA share: which samples to take, and how to lay them out for a model."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from analyzer import QuantplanError
from analyzer.capture.inputs import map_tensors, read_example

from ..models.examples import continues_text, taken_by
from ..models.preprocessors import OWN_INPUTS
from ..models.source import Source

Item = TypeVar("Item")
Sample = dict[str, Tensor]  # a batch of one, by input name


_NEUTRAL = {"mask": 1, "type_ids": 0}  # by how an input's name ends: what a model assumes without it


def check_count(samples: int) -> None:
    if samples < 1:
        raise QuantplanError(f"The number of samples must be 1 or more, not {samples}.")


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Evenly spaced, since folders and tables are often sorted by class."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def example_tensors(source: Source) -> dict[str, Tensor]:
    return dict(read_example(source.example).named_tensors(source.model))


def is_causal(source: Source) -> bool:
    """Whether it is a language model that continues the text that it is given."""
    return continues_text(source.model, example_tensors(source))


def reads_images_too(source: Source) -> bool:
    takes_images = is_causal(source) and "pixel_values" in inspect.signature(source.model.forward).parameters
    return takes_images and (source.example_is_ours or "pixel_values" in example_tensors(source))


def lacking(source: Source, sample: Mapping[str, Tensor]) -> list[str]:
    """The inputs that the model needs, and that a sample does not have. A language model can do with its text."""
    wanted = example_tensors(source)
    given = _completed(sample, wanted)
    names = [name for name in wanted if name not in given]
    if names and source.example_is_ours and is_causal(source):
        takes = inspect.signature(source.model.forward).parameters
        return [name for name in names if name == "input_ids" or takes[name].default is inspect.Parameter.empty]
    return names


def batches_like(source: Source, samples: Sequence[Mapping[str, Tensor]], origin: object) -> list[Any]:
    """Samples, each a batch of one by input name, in the example's containers and batch size."""
    wanted = example_tensors(source)
    if missing := [name for sample in samples for name in lacking(source, sample)]:
        missed = ", ".join(dict.fromkeys(missing))
        raise QuantplanError(f"The model also reads {missed}, which {origin} does not give. {OWN_INPUTS}")
    samples = [_completed(sample, wanted) for sample in samples]
    if source.example_is_ours:  # it has one sample, and may lack inputs that the data has
        inputs = (taken_by(source.model, {**dict.fromkeys(wanted), **sample}) for sample in samples)
        return [{name: x.to(wanted.get(name, x)) for name, x in each.items()} for each in inputs]
    for sample in samples:
        if lost := [k for k, x in taken_by(source.model, sample).items() if k not in wanted and x.min() != x.max()]:
            raise QuantplanError(
                f"{origin} also gives the model {', '.join(lost)}, which the example lacks. "
                "Add that to the example, or give no example."
            )
    # A model may be written for one batch size. Samples of unequal length go one by one, which needs no padding.
    sizes = {
        len(tensor) if tensor.ndim and samples[0][name].shape[:1] == (1,) else 1 for name, tensor in wanted.items()
    }
    alike = all(sample[name].shape == samples[0][name].shape for sample in samples for name in wanted)
    size = min(*sizes, len(samples)) if alike else 1
    groups = [samples[start : start + size] for start in range(0, len(samples) - size + 1, size)]
    return [_filled(source.example, [_joined([each[name] for each in group]) for name in wanted]) for group in groups]


def _completed(sample: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> Sample:
    """With the masks and token types that it leaves out. Each is as large as the input that it describes."""
    completed = dict(sample)
    for name, example in wanted.items():
        value = next((value for ending, value in _NEUTRAL.items() if name.endswith(ending)), None)
        if value is None or name in sample or example.dim() < 2:
            continue
        axes = slice(1 - example.dim(), None)
        for other in wanted:
            is_same_side = other.startswith("decoder_") == name.startswith("decoder_")
            if other in sample and is_same_side and wanted[other].shape[axes] == example.shape[axes]:
                completed[name] = example.new_full((len(sample[other]), *sample[other].shape[axes]), value)
                break
    return completed


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _filled(example: Any, tensors: list[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(dict(example) if isinstance(example, Mapping) else example, lambda old: next(remaining).to(old))
