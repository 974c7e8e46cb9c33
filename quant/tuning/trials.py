"""Runs one prepared model under many settings, and measures the damage."""

from collections.abc import Collection
from functools import cached_property
from math import fsum
from typing import Any

from torch import Tensor

from analyzer.capture.inputs import Arguments, sample_count
from analyzer.capture.isolation import quiet_and_seeded

from ..evaluation import Metric
from ..execution.running import evaluating, run_batch
from ..planning.plan import Plan
from ..progress import track
from ..runtime.calibration import observe, run_batches
from ..runtime.quantization import PreparedLayer, Quantization, Tap
from ..runtime.rounding import Rounding
from ..runtime.runners import Runner, running
from ..runtime.sharding import gathered, share
from .samples import Samples

MAX_RECORDED_BYTES = 2 * 2**30


class _Partial(Runner):
    """Quantizes only the chosen layers, or everything if there is no choice. What calibration missed stays in float."""

    def __init__(self, quantization: Quantization, chosen: Collection[str] | None) -> None:
        super().__init__(quantization)
        self.chosen = chosen
        self.reached = False  # whether a chosen layer has been met

    def _takes(self, name: str, tap: Tap) -> bool:
        taken = (self.chosen is None or name in self.chosen) and (tap.quantizer is None or tap.quantizer.is_ready)
        self.reached |= taken
        return taken

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        return super().weight(layer, name, weight) if self._takes(layer.name, layer.input) else weight

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        owner = self.quantization.results[tap.name].layer if tap.name in self.quantization.results else tap.name
        return super().activation(tap, tensor, channel_axis) if self._takes(owner, tap) else tensor


class _Recording(_Partial):
    """Runs in float, and keeps each layer's result while there is room."""

    def __init__(self, quantization: Quantization, room: int) -> None:
        super().__init__(quantization, ())
        self.room = room
        self.results: list[tuple[str, Tensor | None]] = []

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        keep = isinstance(result, Tensor) and result.nbytes <= self.room and _is_pure(func, kwargs)
        self.room -= result.nbytes if keep else 0
        self.results.append((layer.name, result.clone() if keep else None))
        return result


class _Replaying(_Partial):
    """Until a chosen layer is met, the run is the float one, so no layer before it is computed again."""

    def __init__(self, quantization: Quantization, chosen: Collection[str], recording: _Recording) -> None:
        super().__init__(quantization, chosen)
        self._results = iter(recording.results)

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, func: Any, args: Any, kwargs: Any) -> Any:
        name, result = next(self._results, ("", None))
        if self.reached or result is None or name != layer.name:
            return func(*args, **kwargs)
        return result.clone()  # the model may write to it


def _is_pure(func: Any, kwargs: dict[str, Any]) -> bool:
    return "out" not in kwargs and not func.__name__.replace("__", "").endswith("_")


class Trials:
    """Calibrates on first need, so scores that were kept cost nothing."""

    def __init__(self, quantization: Quantization, samples: Samples) -> None:
        self.quantization, self.samples = quantization, samples
        self._widest = self.quantization.plan  # what it was prepared with, under which every tensor is observed

    def reference(self, piece: Arguments) -> Any:
        return self._run(_Partial(self.quantization, ()), piece)

    def follow(self, plan: Plan) -> None:
        """Takes on the plan's settings. All ranks must call it."""
        rounding = self._rounding
        self.quantization.configure(plan)
        rounding.round()

    def alone(self, layers: Collection[str], metric: Metric) -> float | None:
        """The damage when only these layers are quantized. None if the data never reaches them."""
        total, reached = 0.0, False
        for piece, recording, reference in self._recorded:
            if any(name in layers for name, _ in recording.results):
                runner = _Replaying(self.quantization, layers, recording)
                total += sample_count(piece) * metric(self._run(runner, piece), reference)
                reached |= runner.reached
        return total / sum(map(sample_count, self.samples.trial)) if reached else None

    def whole(self, plan: Plan, metric: Metric) -> float:
        """The plan's damage on the data that was kept aside. All ranks must call it."""
        self.follow(plan)
        pieces = self.samples.aside

        def work() -> list[float]:
            return [
                sample_count(piece) * metric(self._run(_Partial(self.quantization, None), piece), self.reference(piece))
                for piece in share(track(pieces, "Checking a whole plan", len(pieces)))
            ]

        return fsum(damage for part in gathered(work) for damage in part) / sum(map(sample_count, pieces))

    @cached_property
    def _rounding(self) -> Rounding:
        quantization, fit = self.quantization, self.samples.fit
        seen = fit + self.samples.trial  # a range for every layer that a trial can reach
        quantization.configure(self._widest)
        observe(quantization, lambda description: track(seen, description, len(seen)))
        return Rounding(quantization, lambda runner: run_batches(runner, track(fit, "Gathering statistics", len(fit))))

    @cached_property
    def _recorded(self) -> list[tuple[Arguments, _Recording, Any]]:
        recorded, room = [], MAX_RECORDED_BYTES
        for piece in self.samples.trial:
            recording = _Recording(self.quantization, room)
            recorded.append((piece, recording, self._run(recording, piece)))
            room = recording.room
        return recorded

    def _run(self, runner: Runner, piece: Arguments) -> Any:
        model = self.quantization.model
        with evaluating(model), running(runner), quiet_and_seeded(model):
            return run_batch(model, piece.for_model(model))
