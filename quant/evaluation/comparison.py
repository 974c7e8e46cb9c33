"""Compares two models batch by batch, and gives the figures and the verdict."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import chain
from math import isfinite, sqrt
from typing import Any

import torch
from torch import nn

from analyzer import Opaque, QuantplanError, analyze, capture
from analyzer.capture.inputs import Arguments

from ..execution.batches import Batches, evaluating, run_batch
from ..execution.padding import without_padding
from .detections import Detections
from .judge import Finding, Sums, Verdict
from .metric import BROKEN, Distance, Metric, choose_metric, finite
from .numbers import energy, squared_gap
from .outputs import paired

_COLLAPSE = (
    "QUALITY HAS COLLAPSED. This model no longer computes what the float model does: do not deploy it. "
    "Calibrate on data like the real thing, use more bits, or let `quantplan tune` find the layers that hurt."
)
_EMPTY = "The model's outputs were empty, so nothing was compared. Give data in which it finds something."
# Each figure's line. The counts appear in the lines of their shares.
_LINES = {
    "agreement": "{agreement:.1%}",
    "pixel agreement": "{pixel agreement:.1%} of {pixels:,.0f} pixels",
    "KL": "{KL:.3g} nats per prediction",
    "cosine": "{cosine:.4f}",
    "matched": "{matched:.1%} of {detections:,.0f} confident detections",
    "new detections": "{new detections:,.0f}",
    "IoU": "{IoU:.3f} on average",
    "score shift": "{score shift:.3f} on average",
}


@dataclass(frozen=True)
class Evaluation:
    metric: str
    why: str  # that metric was chosen
    damage: float  # lower is better
    verdict: Verdict  # "unknown" where no metric that fits had anything to judge
    figures: dict[str, float]  # the task's own, such as agreement, KL, cosine or IoU
    errors: dict[str, float]  # by output: relative, in the Euclidean norm. Detections have none.
    warnings: list[str]

    @property
    def has_collapsed(self) -> bool:
        return self.verdict == "collapsed"

    def to_dict(self) -> dict[str, object]:
        """Plain data for JSON, which has no NaN: a figure that is not finite is None."""
        tables = {"figures": self.figures, "errors": self.errors}
        return asdict(self) | {
            key: {name: value if isfinite(value) else None for name, value in table.items()}
            for key, table in tables.items()
        }

    def rows(self) -> dict[str, str]:
        """The figures in words, by label."""
        rows = {"judged by": f"{self.metric}, as {self.why}"}
        rows |= {name: line.format_map(self.figures) for name, line in _LINES.items() if name in self.figures}
        if "predictions" in self.figures:
            rows["agreement"] += f" of {self.figures['predictions']:,.0f} predictions"
        if self.metric not in rows:
            rows["damage"] = f"{self.damage:.3g}"
        if self.errors:
            first, *others = self.errors
            rows["output error"] = f"{self.errors[first]:.2%} against the float model"
            if others:
                worst = max(others, key=self.errors.__getitem__)
                rows["other outputs"] = f"at worst {self.errors[worst]:.2%}, in {worst}"
        return rows

    def __str__(self) -> str:
        return "\n".join([*(f"{label:17}{text}" for label, text in self.rows().items()), *self.warnings])


@dataclass
class _Tally:
    damage: float = 0.0  # the sum over the batches, each times its weight
    weight: int = 0
    sums: Sums = field(default_factory=lambda: defaultdict(float))

    def add(self, damage: float, weight: int, sums: Sums) -> None:
        if weight:
            self.damage += damage * weight
            self.weight += weight
        for key, value in sums.items():
            self.sums[key] += value

    @property
    def mean(self) -> float:
        return self.damage / (self.weight or 1)


class Comparison:
    """Keeps only sums, so it takes any amount of data."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self._tallies = [(judge, _Tally()) for judge in metric.judges]
        self._own = _Tally()  # of the user's function
        self._noise: Sums = defaultdict(float)
        self._signal: Sums = defaultdict(float)

    def add(self, output: object, float_output: object) -> None:
        found, expected = paired(output, float_output)
        for judge, tally in self._tallies:
            tally.add(judge.damage(found, expected), judge.weight(expected), judge.count(found, expected))
        if self.metric.function:
            samples = next((len(tensor) for tensor in expected.values() if tensor.dim()), 1)
            self._own.add(self.metric(output, float_output), samples or 1, {})
        unordered = [judge for judge in self.metric.judges if isinstance(judge, Detections)]
        for name, tensor in expected.items():
            is_ordered = not any(judge.reads(name) for judge in unordered)
            if tensor.is_floating_point() and is_ordered and (tensor.numel() or found[name].numel()):
                self._noise[name] += squared_gap(found[name], tensor)
                self._signal[name] += energy(tensor)

    def result(self) -> Evaluation:
        errors = {name: sqrt(noise / (self._signal[name] or 1)) for name, noise in self._noise.items()}
        findings = [
            judge.conclude(tally.mean, tally.sums, {name: errors[name] for name in errors if judge.reads(name)})
            for judge, tally in self._tallies
        ] or [Finding("unknown")]
        damage = finite(self._own.mean + sum(tally.mean for _, tally in self._tallies))
        figures = {name: value for finding in findings for name, value in finding.figures.items()}
        verdict, warnings = findings[0].verdict, [warning for finding in findings for warning in finding.warnings]
        if damage == BROKEN or any(finding.verdict == "collapsed" for finding in findings):
            verdict, warnings = "collapsed", [_COLLAPSE]
        elif not (errors or figures or self.metric.function):
            warnings = [_EMPTY]
        return Evaluation(self.metric.name, self.metric.why, damage, verdict, figures, errors, warnings)


def evaluate(
    model: nn.Module,
    quantized: Callable[..., object],
    batches: Iterable[Any],
    metric: str | Distance = "auto",
    *,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> Evaluation:
    """How well `quantized` keeps to `model`, which runs in float32 whatever its own type. Both stay as they were.

    `metric` is auto, kl, error, cosine, boxes, or a function of the quantized and the float model's outputs.
    """
    comparison = None
    with ExitStack() as modes:
        for each in (model, quantized):
            if isinstance(each, nn.Module):
                modes.enter_context(evaluating(each))
        for part, expected in _references(model, Batches(batches, to_inputs)):
            if comparison is None:
                facts = analyze(capture(model, part, "eager", opaque=opaque)) if isinstance(metric, str) else None
                comparison = Comparison(choose_metric(metric, expected, facts))
            placed = part.for_model(quantized) if isinstance(quantized, nn.Module) else part
            comparison.add(run_batch(quantized, placed), expected)
    if comparison is None:
        raise QuantplanError("There are no batches to evaluate on. Give at least one.")
    return comparison.result()


def _references(model: nn.Module, batches: Iterable[Arguments]) -> Iterator[tuple[Arguments, object]]:
    """Each batch in parts without padding, with the float32 model's result."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    widened = {name: each.float() for name, each in tensors if each.dtype in (torch.float16, torch.bfloat16)}

    def in_float32(*args: object, **kwargs: object) -> object:
        return torch.func.functional_call(model, widened, args, kwargs)

    def run(part: Arguments) -> object:

        if not widened:
            return run_batch(model, part.for_model(model))
        device = next(iter(widened.values())).device
        precise = part.map(lambda each: each.to(device, torch.float32 if each.is_floating_point() else None, copy=True))
        return run_batch(in_float32, precise)

    for batch in batches:
        parts = without_padding(batch, model)
        for index, part in enumerate(parts):
            try:
                expected = run(part)
            except QuantplanError:
                if index or part is batch:
                    raise
                yield batch, run(batch)  # the model is written for one length
                break
            yield part, expected
