"""What the readers of DATA share: which samples to take, and how to lay them out for a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from analyzer import QuantplanError
from analyzer.capture.inputs import map_tensors, read_example
from analyzer.errors import brief

from ..models.repository import Repository
from ..models.source import Source

Item = TypeVar("Item")
Sample = dict[str, Tensor]  # a batch of one, by input name

OWN_INPUTS = "Give ready inputs instead, as a .safetensors or .npz file or by file.py:factory."


def check_count(samples: int) -> None:
    if samples < 1:
        raise QuantplanError(f"The number of samples must be 1 or more, not {samples}.")


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Evenly spaced, since folders and tables are often sorted by class."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def example_tensors(source: Source) -> dict[str, Tensor]:
    return dict(read_example(source.example).named_tensors(source.model))


def batches_like(source: Source, samples: Sequence[Mapping[str, Tensor]], origin: object) -> list[Any]:
    """Samples, each a batch of one by input name, in the example's containers and batch size."""
    wanted = example_tensors(source)
    if missing := [name for name in wanted if name not in samples[0]]:
        raise QuantplanError(f"The model also reads {', '.join(missing)}, which {origin} does not give. {OWN_INPUTS}")
    # A model may be written for one batch size. Samples of unequal length go one by one, which needs no padding.
    sizes = {
        len(tensor) if tensor.ndim and samples[0][name].shape[:1] == (1,) else 1 for name, tensor in wanted.items()
    }
    alike = all(sample[name].shape == samples[0][name].shape for sample in samples for name in wanted)
    size = min(*sizes, len(samples)) if alike else 1
    groups = [samples[start : start + size] for start in range(0, len(samples) - size + 1, size)]
    return [_filled(source.example, [_joined([each[name] for each in group]) for name in wanted]) for group in groups]


def from_hub(source: Source, what: str, load: Callable[..., Item]) -> Item | None:
    """What is stored beside a Hugging Face model, by a `from_pretrained`. None for any other model."""
    name = getattr(getattr(source.model, "config", None), "name_or_path", None)
    if not name:
        return None
    repository = source.repository or Repository(name)  # a factory's model has none of ours
    try:
        return load(repository.name, **repository.options)
    except Exception as error:
        needs_code = "trust_remote_code" in str(error) and not repository.trust_remote_code
        cure = "If you trust its code, add --trust-remote-code." if needs_code else OWN_INPUTS
        raise QuantplanError(f"Cannot load the {what} of {name} ({brief(error)}). {cure}") from error


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _filled(example: Any, tensors: list[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(dict(example) if isinstance(example, Mapping) else example, lambda old: next(remaining).to(old))
