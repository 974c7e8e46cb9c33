"""Reads batches, and runs a model on one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, read_example, without_labels
from analyzer.errors import brief


def examples(batches: Iterable[Any], to_inputs: Callable[[Any], Any] | None = None) -> Iterator[Arguments]:
    if isinstance(batches, Tensor | Mapping):
        raise QuantplanError("`batches` is one example. Give an iterable of them, such as [example].")
    if to_inputs is None and isinstance(batches, DataLoader):
        to_inputs = without_labels
    return (read_example(batch, to_inputs) for batch in batches)


def run_batch(model: Callable[..., Any], batch: Arguments) -> Any:
    try:
        return batch(model)
    except QuantplanError:
        raise
    except Exception as error:
        raise QuantplanError(
            f"The model failed on a batch ({batch.describe()}) with {brief(error)}. Give batches like the example."
        ) from error


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode without gradients, and each module's own mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
