"""Classes, tokens and masks: judged by KL and by how often the top choice stays."""

from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from .judge import Finding, Judge, Sums, signed_sum, verdict_of
from .numbers import LARGE_ERROR, MAX_ERROR
from .outputs import Outputs

MIN_AGREEMENT = 0.7  # 8-bit language models keep about 0.85, since many of their predictions are near ties
MAX_KL = 0.25
_NOTABLE_KL = 0.05
_NOTABLE_ERROR = 0.1
_MAX_LOG_RATIO = 60  # its exponential is still a float32


@dataclass
class Classes(Judge):
    """The damage is the KL from the float model's distribution, in nats per prediction."""

    names: list[str]
    is_guess: bool = False  # the outputs look like logits, but may be a regression
    are_probabilities: bool = False
    metric = "KL"

    def weight(self, expected: Outputs) -> int:
        scores = expected[self.names[0]]
        return scores.numel() // (scores.shape[class_axis(scores)] or 1)

    def damage(self, found: Outputs, expected: Outputs) -> float:
        total = 0.0
        for name in self.names:
            log_p = self._log_probabilities(expected[name])
            p, gap = log_p.exp(), self._log_probabilities(found[name]).sub_(log_p).clamp_(max=_MAX_LOG_RATIO)
            # Σ p (e^gap - 1 - gap) is the KL too, but no terms cancel, so float32 resolves a very small one.
            total += float(torch.where(p > 0, gap.expm1().sub_(gap).mul_(p), 0).sum()) / (len(p) or 1)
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
            same = _rows(found[name]).argmax(-1) == _rows(expected[name]).argmax(-1)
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
        warnings = []
        if self.is_guess:
            # A regression of large numbers has a huge KL at a tiny error, and one of small numbers has none at all.
            if not is_kept and error <= _NOTABLE_ERROR:
                warnings.append("If the output is logits, it is badly hurt: --metric kl gives that verdict.")
            is_kept = error <= (MAX_ERROR if is_kept else _NOTABLE_ERROR)
            if error > LARGE_ERROR:
                warnings.append(f"The output is over {LARGE_ERROR:.0%} off. KL means something only for logits.")
        if sums["predictions"]:
            figures = {"agreement": agreement, "predictions": count}
        else:
            figures = {"pixel agreement": agreement, "pixels": count}
        return Finding(verdict_of(is_kept), {**figures, "KL": damage}, warnings)

    def _log_probabilities(self, scores: Tensor) -> Tensor:
        if self.are_probabilities:
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return _rows(scores).log_softmax(-1)


def class_axis(scores: Tensor) -> int:
    """A map has its classes or features before its height and width."""
    return 1 if scores.dim() > 3 else -1


def has_classes(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.shape[class_axis(tensor)] > 1


def _rows(scores: Tensor) -> Tensor:
    return scores.movedim(class_axis(scores), -1).flatten(0, -2)
