"""Reads batches, and runs a model on one."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, read_example, without_labels
from analyzer.errors import brief, raise_if_out_of_memory


def calls_in(batches: Iterable[Any], to_inputs: Callable[[Any], Any] | None = None) -> Iterator[Arguments]:
    """The user's batches as calls of the model, each read only when it is asked for."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise QuantplanError(f"`batches` is one {type(batches).__name__}. Give a list of examples or a DataLoader.")
    to_inputs = to_inputs or (without_labels if isinstance(batches, DataLoader) else None)
    calls = (read_example(batch, to_inputs) for batch in batches)
    # A generator may refill one tensor again and again.
    return calls if isinstance(batches, Sequence) else (call.map(Tensor.clone) for call in calls)


class Batches:
    """The same calls, in a form that can be read more than once."""

    def __init__(self, batches: Iterable[Any], to_inputs: Callable[[Any], Any] | None = None) -> None:
        if isinstance(batches, Iterator):
            batches, to_inputs = list(calls_in(batches, to_inputs)), None
        self._batches, self._to_inputs = batches, to_inputs

    def __iter__(self) -> Iterator[Arguments]:
        return calls_in(self._batches, self._to_inputs)


def without_cache(model: torch.nn.Module, batch: Arguments) -> Arguments:
    """A transformers model keeps the keys and values of all its blocks, unless it is asked not to."""
    if not hasattr(model, "config"):
        return batch
    takes = inspect.signature(model.forward).parameters
    # One that wraps a language model may only pass the argument on to it.
    passes_it_on = "kwargs" in takes and not takes.keys().isdisjoint(("past_key_values", "cache"))
    if "use_cache" not in takes and not passes_it_on:
        return batch
    return Arguments(batch.args, {"use_cache": False, **batch.kwargs})


def run_batch(model: Callable[..., Any], batch: Arguments) -> Any:
    try:
        return batch(model)
    except QuantplanError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise QuantplanError(
            f"The model failed on a batch ({batch.describe()}) with {brief(error)}. Give batches like the example."
        ) from error


def succeeds(run: Callable[[], object]) -> bool:
    """Whether a model takes a batch. It may be written for one length or one batch size."""
    try:
        run()
    except QuantplanError as fault:
        raise_if_out_of_memory(fault)
        return False
    return True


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
