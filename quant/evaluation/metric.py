"""One number for how far a quantized model's output is from the float model's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from analyzer import Facts, QuantplanError
from analyzer.errors import brief

from .judge import Judge
from .outputs import outputs_of, paired
from .tasks import Task

Distance = Callable[[Any, Any], SupportsFloat]  # of the quantized and the float model's results

BROKEN = 1e6  # the damage of an output that is not finite


@dataclass(frozen=True)
class Metric:
    """The sum of its judges' damages, or else the user's own function."""

    name: str
    why: str
    judges: Sequence[Judge] = ()
    function: Distance | None = None

    def __call__(self, output: object, float_output: object) -> float:
        """The damage on one batch. Lower is better."""
        if self.function:
            return finite(self._apply(self.function, output, float_output))
        found, expected = paired(output, float_output)
        return finite(sum(judge.damage(found, expected) for judge in self.judges))

    def probe(self, output: object, generator: torch.Generator) -> Tensor | None:
        """A random scalar of an output that carries gradients. None if the damage has no gradient.

        If g is its gradient, a small change d of the output does the damage E[(g · d)²] / 2 on this batch.
        """
        outputs = outputs_of(output)
        probes = [probe for judge in self.judges if (probe := judge.probe(outputs, generator)) is not None]
        return torch.stack(probes).sum() if probes else None

    def _apply(self, function: Distance, output: object, float_output: object) -> float:
        try:
            return float(function(output, float_output))
        except QuantplanError:
            raise
        except Exception as error:
            raise QuantplanError(
                f"The metric {self.name} failed with {brief(error)}. "
                "It must take the quantized and the float model's outputs, and return a number."
            ) from error


@dataclass
class MetricChoice:
    """Gives the metric, once it is called with a result of the float model."""

    wanted: str | Distance
    facts: Facts | None  # without them, only the outputs' names, shapes and values tell the task
    has_logits: bool | None = None  # if that is known already

    @classmethod
    def of(cls, model: nn.Module, wanted: str | Distance, facts: Facts | None) -> "MetricChoice":
        """transformers calls a regression's output logits too, and only its config tells them apart."""
        is_regression = getattr(getattr(model, "config", None), "problem_type", None) == "regression"
        return cls(wanted, facts, False if is_regression else None)

    def __call__(self, output: object) -> Metric:
        return choose_metric(self.wanted, output, self.facts, self.has_logits)


def choose_metric(
    wanted: str | Distance, output: object, facts: Facts | None = None, has_logits: bool | None = None
) -> Metric:
    if callable(wanted):
        return Metric(getattr(wanted, "__name__", type(wanted).__name__), "it was given", function=wanted)
    judges, why = Task(output, facts, has_logits).judges(wanted)
    return Metric(" + ".join(judge.metric for judge in judges), why, judges)


def finite(damage: float) -> float:
    return damage if isfinite(damage) else BROKEN
