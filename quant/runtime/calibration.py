"""Sets a prepared model's scales from data."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from math import inf
from typing import Any

from torch import nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments
from analyzer.passes.blind_spots import listed

from ..execution.padding import without_padding
from ..execution.running import evaluating, examples, run_batch
from ..progress import track
from ..transforms.smooth import update_smoothing
from .observers import Observer
from .quantization import Quantization, quantization_of
from .rounding import Rounding
from .runners import Float, Observing, Runner, running
from .sharding import gathered, share

_SLACK = 0.01  # of a tensor's magnitude, for the rounding of half precision


def calibrate(
    prepared: nn.Module, batches: Iterable[Any], *, to_inputs: Callable[[Any], Any] | None = None
) -> list[str]:
    """Set every scale anew from these batches. Returns, and warns of, the planned quantizers that never fired.

    In a process group the ranks share the work, so all must call this, with the same batches.
    """
    quantization = quantization_of(prepared)
    weights = [each for layer in quantization.layers.values() for each in layer.weights.values()]
    if isinstance(batches, Iterator) and (
        _smooths(quantization) or any(each.spec.rounding == "gptq" for each in weights)
    ):
        batches = list(batches)  # they are read more than once

    def data(description: str) -> Iterator[Arguments]:
        return track(examples(batches, to_inputs), description, _length(batches))

    fired = observe(quantization, data)
    Rounding(quantization, lambda runner: run_batches(runner, data("Gathering statistics"))).round()
    if strays := _out_of_range(quantization):
        warnings.warn(
            f"These inputs went outside the range that the plan gives them, and are clipped: {listed(strays)}. "
            "Unless that is meant, widen their `input_range` and set `signed: true`, or plan with another example.",
            stacklevel=2,
        )
    if silent := _never_fired(quantization, fired):
        warnings.warn(
            f"These quantizers never fired in calibration: {listed(silent)}. "
            "Give data that reaches them, or make them dynamic or skip them in the plan.",
            stacklevel=2,
        )
    return silent


def observe(quantization: Quantization, data: Callable[[str], Iterable[Arguments]]) -> set[str]:
    """Sets the scales, each rank seeing its share of the batches. Returns the layers and taps that fired."""
    if _smooths(quantization):
        with running(Float(quantization)), evaluating(quantization.model):
            update_smoothing(quantization.model, unpadded(quantization, data("Smoothing")))
    before = quantization.observers
    runner = Observing(quantization)

    def work() -> tuple[int, set[str], dict[str, Observer]]:
        quantization.observers = defaultdict(Observer)
        return run_batches(runner, share(data("Calibrating"))), runner.fired, quantization.observers

    try:
        counts, fired, observers = zip(*gathered(work), strict=True)
    finally:
        quantization.observers = before
    if not any(counts):
        raise QuantplanError("There are no batches to calibrate on. Give at least one.")
    quantization.observers = defaultdict(Observer)
    for seen in observers:
        for point, observer in seen.items():
            quantization.observers[point].merge(observer)
    quantization.fit()
    return set().union(*fired)


def run_batches(runner: Runner, batches: Iterable[Arguments]) -> int:
    """Runs the model on each batch, without its padding. Returns how many runs there were."""
    model, count = runner.quantization.model, 0
    with evaluating(model), running(runner):
        for part in unpadded(runner.quantization, batches):
            run_batch(model, part)
            count += 1
    return count


def unpadded(quantization: Quantization, batches: Iterable[Arguments]) -> Iterator[Arguments]:
    """Copies on the model's device, with their padding taken out unless the model needs it."""
    model, may_trim = quantization.model, None
    for given in batches:
        batch = given.for_model(model)
        parts = without_padding(batch, model) if may_trim is not False else [batch]
        if may_trim is None and parts and parts[0] is not batch:
            shortest = min(
                parts, key=lambda part: min(tensor.shape[1:2] or (inf,) for _, tensor in part.named_tensors(model))
            )
            if not (may_trim := runs(quantization, shortest) or not runs(quantization, batch)):
                warnings.warn(
                    "The model needs its inputs at full length, so padding counts in the ranges.", stacklevel=2
                )
                parts = [batch]
        yield from parts


def runs(quantization: Quantization, batch: Arguments) -> bool:
    """Whether the float model takes the batch. It may be written for one length or one batch size."""
    with evaluating(quantization.model), running(Float(quantization)):
        try:
            run_batch(quantization.model, batch.for_model(quantization.model))
        except QuantplanError:
            return False
    return True


def _smooths(quantization: Quantization) -> bool:
    return any(record.name == "smooth" for record in quantization.plan.transforms)


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def _out_of_range(quantization: Quantization) -> list[str]:
    """A proof holds for the example's path, and a plan may be edited, so the data has the last word."""
    strays = []
    for tap in quantization.taps():
        if tap.point in quantization.results:
            continue  # that tensor is observed before its clamp
        if tap.quantizer and (seen := quantization.observers.get(tap.point)) and seen.has_data:
            (low, high), spec = tap.quantizer.bounds, tap.quantizer.spec
            low = low if spec.signed or spec.asymmetric else max(low, 0)
            if max(low - seen.low, seen.high - high) > _SLACK * max(seen.high, -seen.low):
                strays.append(f"{tap.name or 'the model'} ({seen.low:.3g} to {seen.high:.3g})")
    return strays


def _never_fired(quantization: Quantization, fired: set[str]) -> list[str]:
    planned = [name for name, layer in quantization.layers.items() if layer.weights]
    planned += [tap.name for tap in quantization.taps() if tap.quantizer]
    return [name for name in dict.fromkeys(planned) if name not in fired]
