"""Classes, tokens and masks: judged by KL and by how often the top choice stays."""

from dataclasses import dataclass
from math import log, sqrt

import torch
from torch import Tensor

from analyzer import QuantplanError

from .judge import Finding, Judge, Sums, Verdict, signed_sum, verdict_of
from .numbers import LARGE_ERROR, NOTABLE_ERROR, Numbers
from .outputs import Outputs

MIN_AGREEMENT = 0.7  # 8-bit language models keep about 0.85, since many of their predictions are near ties
MAX_KL = 0.25
_NOTABLE_KL = 0.05
_LEAST_TO_TELL = 8  # classes, and rows
_MANY_CLASSES = 100  # few regressions have as many targets
_ROWS_TO_TELL = 256
_LEADS = (2, 50)  # of a trained classifier's best score over its mean one, in nats
_MAX_LOG_RATIO = 60  # its exponential is still a float32


@dataclass
class Classes(Judge):
    """The damage is the KL from the float model's distribution, in nats per prediction."""

    names: list[str]
    are_probabilities: bool = False
    metric = "KL"

    def weight(self, expected: Outputs) -> int:
        scores = expected[self.names[0]]
        return scores.numel() // (scores.shape[class_axis(scores)] or 1)

    def damage(self, found: Outputs, expected: Outputs) -> float:
        total = 0.0
        for name in self.names:
            if found[name].shape != expected[name].shape:
                raise QuantplanError(
                    f"The result gives {name} the shape {list(found[name].shape)}, and the float model "
                    f"{list(expected[name].shape)}. Give the model that it was made from."
                )
            log_p = self._log_probabilities(expected[name])
            p, gap = log_p.exp(), self._log_probabilities(found[name]).sub_(log_p).clamp_(max=_MAX_LOG_RATIO)
            # Σ p (e^gap - 1 - gap) is the KL too, but no terms cancel, so float32 resolves a very small one.
            total += float(torch.where(p == 0, 0, gap.expm1().sub_(gap).mul_(p)).sum()) / (len(p) or 1)
        return total / len(self.names)

    def probe(self, outputs: Outputs, generator: torch.Generator) -> Tensor:
        """Like the log-likelihood of labels drawn from the output itself, but every class counts each time."""
        parts = []
        for name in self.names:
            log_p = self._log_probabilities(outputs[name].float())
            roots = (log_p.detach() / 2).exp_()
            parts.append(
                signed_sum(log_p.clamp(min=-_MAX_LOG_RATIO) * roots, generator)
                / sqrt((len(log_p) or 1) * len(self.names))
            )
        return torch.stack(parts).sum()

    def count(self, found: Outputs, expected: Outputs) -> Sums:
        sums = {"agreed": 0.0, "predictions": 0.0, "pixels": 0.0}
        for name in self.names:
            best, choices = _rows(found[name]).max(-1)
            same = (choices == _rows(expected[name]).argmax(-1)) & best.isfinite()
            sums["agreed"] += int(same.sum())
            sums["pixels" if expected[name].dim() > 3 else "predictions"] += len(same)
        return sums

    def conclude(self, damage: float, sums: Sums, errors: dict[str, float]) -> Finding:
        count = sums["predictions"] + sums["pixels"]
        if not count:
            return Finding("unknown")
        agreement, error = sums["agreed"] / count, max(errors.values())
        # Flat outputs, as of an untrained model, have near ties and almost no KL. There the error decides.
        strays = agreement < MIN_AGREEMENT and (damage > _NOTABLE_KL or error > LARGE_ERROR)
        is_kept = damage <= MAX_KL and not strays
        if sums["predictions"]:
            figures = {"agreement": agreement, "predictions": count}
        else:
            figures = {"pixel agreement": agreement, "pixels": count}
        return Finding(verdict_of(is_kept), {**figures, "KL": damage})

    def _log_probabilities(self, scores: Tensor) -> Tensor:
        if self.are_probabilities:
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return _rows(scores).log_softmax(-1)


@dataclass
class NumbersOrClasses(Numbers):
    """Outputs that may be either. The damage is their error, which suits both, and the verdict must hold for both."""

    def count(self, found: Outputs, expected: Outputs) -> Sums:
        classes = Classes(self.names)
        weight = classes.weight(expected)
        kl = {"KL": classes.damage(found, expected) * weight, "rows": weight}
        return super().count(found, expected) | classes.count(found, expected) | kl

    def conclude(self, damage: float, sums: Sums, errors: dict[str, float]) -> Finding:
        own = super().conclude(damage, sums, errors)
        as_classes = Classes(self.names).conclude(sums["KL"] / (sums["rows"] or 1), sums, errors)
        if own.verdict != "kept" or as_classes.verdict != "collapsed":
            return Finding(own.verdict, as_classes.figures, own.warnings)
        # A regression of large numbers has a huge KL at a tiny error.
        verdict: Verdict = "kept" if max(errors.values()) <= NOTABLE_ERROR else "unknown"
        doubt = "If the output is class scores, it is badly hurt. Say which it is, with --metric kl or --metric error."
        return Finding(verdict, as_classes.figures, [*own.warnings, doubt])


def look_like_classes(scores: Tensor) -> bool:
    """A trained classifier's best score stands out, and not just because its column is larger than the others."""
    rows = _rows(scores.detach())
    rows = rows[:: len(rows) // _ROWS_TO_TELL + 1].float()
    if len(rows) < _LEAST_TO_TELL:
        return rows.shape[1] >= _MANY_CLASSES and _have_a_leader(rows)
    return rows.shape[1] >= _LEAST_TO_TELL and _have_a_leader(rows) and _have_a_leader(rows - rows.median(0).values)


def _have_a_leader(rows: Tensor) -> bool:
    """Whether the best is further from the others than the largest of as many chance draws would be."""
    leads = rows.amax(1) - rows.mean(1)
    return bool((leads / rows.std(1)).nanmean() > sqrt(2 * log(rows.shape[1])) and _LEADS[0] < leads.mean() < _LEADS[1])


def class_axis(scores: Tensor) -> int:
    """A map has its classes or features before its height and width."""
    return 1 if scores.dim() > 3 else -1


def has_classes(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.shape[class_axis(tensor)] > 1


def _rows(scores: Tensor) -> Tensor:
    return scores.movedim(class_axis(scores), -1).flatten(0, -2)
