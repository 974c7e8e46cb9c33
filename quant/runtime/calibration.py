"""Sets a prepared model's scales from data."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, read_example, without_labels
from analyzer.errors import brief
from analyzer.passes.blind_spots import listed

from ..progress import track
from .padding import without_padding
from .quantization import Quantization, quantization_of
from .runners import Observing, Runner, evaluating, running


def calibrate(
    prepared: nn.Module, batches: Iterable[Any], *, to_inputs: Callable[[Any], Any] | None = None
) -> list[str]:
    """Set every scale anew from these batches. Returns, and warns of, the planned quantizers that never fired."""
    quantization = quantization_of(prepared)
    before = quantization.observers.copy()
    quantization.observers.clear()
    runner = Observing(quantization)
    try:
        if not run_batches(runner, track(examples(batches, to_inputs), "Calibrating", _length(batches))):
            raise QuantplanError("There are no batches to calibrate on. Give at least one.")
    except BaseException:
        quantization.observers = before
        raise
    quantization.fit()
    if silent := _never_fired(quantization, runner.fired):
        warnings.warn(
            f"These quantizers never fired in calibration: {listed(silent)}. "
            "Give data that reaches them, or make them dynamic or skip them in the plan.",
            stacklevel=2,
        )
    return silent


def examples(batches: Iterable[Any], to_inputs: Callable[[Any], Any] | None = None) -> Iterator[Arguments]:
    if isinstance(batches, Tensor | Mapping):
        raise QuantplanError("`batches` is one example. Give an iterable of them, such as [example].")
    if to_inputs is None and isinstance(batches, DataLoader):
        to_inputs = without_labels
    return (read_example(batch, to_inputs) for batch in batches)


def run_batches(runner: Runner, batches: Iterable[Arguments]) -> int:
    """Runs the model on each batch, without its padding. Returns how many there were."""
    model, count = runner.quantization.model, 0
    with evaluating(model), running(runner):
        for count, batch in enumerate(batches, 1):
            for part in without_padding(batch.for_model(model), model):
                try:
                    part(model)
                except QuantplanError:
                    raise
                except Exception as error:
                    raise QuantplanError(
                        f"The model failed on batch {count} ({part.describe()}) with {brief(error)}. "
                        "Give batches like the example."
                    ) from error
    return count


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def _never_fired(quantization: Quantization, fired: set[str]) -> list[str]:
    planned = [name for name, layer in quantization.layers.items() if layer.weights]
    planned += [tap.name for tap in quantization.taps() if tap.quantizer]
    return [name for name in dict.fromkeys(planned) if name not in fired]
