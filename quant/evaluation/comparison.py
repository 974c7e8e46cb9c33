"""Compares a quantized model's outputs with the float model's, batch by batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf, sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from ..execution.shelf import Shelf
from .classes import Classes, has_classes
from .detections import Detections
from .evaluation import COLLAPSE, Choices, Evaluation
from .judge import Finding, Judge, Sums
from .metric import BROKEN, Metric, finite
from .numbers import MIN_SAME, Labels, energy, squared_gap
from .outputs import Outputs, named_alike, outputs_of, widened
from .ranking import Scores, order_of

ELEMENTS_AT_ONCE = 2**21  # of the logits

_CHANGED = "The whole numbers in {} have changed in {:.0%} of their places. If they are answers, use more bits."
_EMPTY = "The model's outputs were empty, so nothing was compared. Give data in which it finds something."
_FLOAT_NAN = "The float model itself gives NaN on this data. Check its weights, and the data."
_INFINITE = "Both models give infinity in places, so they cannot be compared there. Check the weights, and the data."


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


class _Reference(NamedTuple):
    """A result of the float model. Large logits are not in it, but wait in pieces, most of them on disk."""

    result: object
    pieces: list[Tensor]


class Comparison(Shelf):
    """Keeps only sums, so it takes any amount of data. `choose` gives the metric for a result of the float model."""

    def __init__(self, choose: Callable[[object], Metric]) -> None:
        super().__init__(share=1 / 4)
        self._choose = choose
        self.metric: Metric | None = None
        self._tallies: dict[int, _Tally] = defaultdict(_Tally)  # by the id of the judge, or of the user's function
        self._noise: Sums = defaultdict(float)
        self._signal: Sums = defaultdict(float)
        self._changed: dict[str, _Tally] = defaultdict(_Tally)  # the whole numbers that no judge reads
        self._flaws: set[str] = set()
        self._scores: list[Tensor] = []
        self._choices: Choices | None = None

    def add(self, run: Callable[[], object], run_in_float: Callable[[], object]) -> None:
        """Runs one batch through both models, with only one's logits in memory at a time."""
        metric, (float_output, pieces) = self._reference(run_in_float())
        output = run()
        found, expected = named_alike(output, float_output)
        judges = metric.judges
        if pieces:
            classes, *judges = judges
            [name] = classes.names
            del expected[name]
            for piece in _in_pieces(found[name]):
                self._count([classes], {name: piece}, {name: pieces.pop(0)})
        else:
            self._note_choices(found, expected)
        self._count(judges, found, expected)
        if metric.function:
            samples = next((len(tensor) for tensor in expected.values() if tensor.dim()), 1)
            self._tallies[id(metric.function)].add(metric(output, float_output), samples or 1, {})

    def _note_choices(self, found: Outputs, expected: Outputs) -> None:
        name = next(iter(expected), "")
        if (
            name
            and expected[name].dim() == 2
            and has_classes(expected[name])
            and found[name].shape == expected[name].shape
        ):
            self._choices = choices = self._choices or Choices([], [], expected[name].shape[1])
            choices.found.extend(found[name].float().argmax(1).tolist())
            choices.expected.extend(expected[name].float().argmax(1).tolist())

    def _reference(self, result: object) -> tuple[Metric, _Reference]:
        self.metric = metric = self.metric or self._choose(result)
        outputs, judge = outputs_of(result), next(iter(metric.judges), None)
        if isinstance(judge, Classes) and len(judge.names) == 1:
            logits = outputs[judge.names[0]]
            if logits.dim() <= 3 and logits.numel() > ELEMENTS_AT_ONCE:
                pieces = [self.keep(piece) for piece in _in_pieces(logits)]
                return metric, _Reference(outputs | {judge.names[0]: logits.new_empty(0)}, pieces)
        return metric, _Reference(result, [])

    def _count(self, judges: Sequence[Judge], found: Outputs, expected: Outputs) -> None:
        found, expected = widened(found, expected)
        for judge in judges:
            self._tallies[id(judge)].add(
                judge.damage(found, expected), judge.weight(expected), judge.count(found, expected)
            )
            if isinstance(judge, Scores):
                self._scores.append(judge.scores(found, expected))
        unordered = [judge for judge in judges if isinstance(judge, Detections)]
        for name, tensor in expected.items():
            if not tensor.is_floating_point():
                if not (unordered or any(judge.reads(name) for judge in judges)):
                    self._changed[name].add(Labels([name]).damage(found, expected), tensor.numel(), {})
                continue
            self._flaws |= _flaws(found[name], tensor)
            if not any(judge.reads(name) for judge in unordered) and (tensor.numel() or found[name].numel()):
                self._noise[name] += squared_gap(found[name], tensor)
                self._signal[name] += energy(tensor)

    def result(self) -> Evaluation:
        assert self.metric
        errors = {name: sqrt(noise / (self._signal[name] or 1)) for name, noise in self._noise.items()}
        findings = [self._finding(judge, errors) for judge in self.metric.judges] or [Finding("unknown")]
        if self._scores:
            findings.append(order_of(torch.cat(self._scores)))
        damage = BROKEN if COLLAPSE in self._flaws else finite(sum(each.mean for each in self._tallies.values()))
        figures = {name: value for finding in findings for name, value in finding.figures.items()}
        verdict, warnings = findings[0].verdict, [warning for finding in findings for warning in finding.warnings]
        if damage == BROKEN or any(finding.verdict == "collapsed" for finding in findings):
            verdict, warnings = "collapsed", [COLLAPSE, *self._flaws & {_FLOAT_NAN}]
        elif _INFINITE in self._flaws:
            verdict, warnings = "unknown", [*warnings, _INFINITE]
        elif changed := [(name, each.mean) for name, each in self._changed.items() if 1 - each.mean < MIN_SAME]:
            verdict, warnings = "unknown", [*warnings, _CHANGED.format(*changed[0])]
        elif not (errors or figures or self.metric.function):
            warnings = [_EMPTY]
        return Evaluation(
            self.metric.name, self.metric.why, damage, verdict, figures, errors, warnings, choices=self._choices
        )

    def _finding(self, judge: Judge, errors: dict[str, float]) -> Finding:
        tally = self._tallies[id(judge)]
        return judge.conclude(tally.mean, tally.sums, {name: errors[name] for name in errors if judge.reads(name)})


def _in_pieces(logits: Tensor) -> Sequence[Tensor]:
    return logits.flatten(0, -2).split(max(ELEMENTS_AT_ONCE // logits.shape[-1], 1))


def _flaws(found: Tensor, expected: Tensor) -> set[str]:
    """What is not finite. Minus infinity that both models give, beside finite numbers, is a mask and no flaw."""
    if expected.isnan().any():
        return {COLLAPSE, _FLOAT_NAN}
    if (is_finite := found.isfinite()).all():
        return set()
    if found.shape != expected.shape or not (found == expected)[~is_finite].all():
        return {COLLAPSE}
    return {_INFINITE} if found.amax() == inf or not is_finite.any() else set()
