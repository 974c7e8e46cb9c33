"""What every task's judge offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from .outputs import Outputs

Verdict = Literal["kept", "collapsed", "unknown"]
Sums = dict[str, float]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    figures: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Judge(ABC):
    """Reads some of a model's outputs as the answer to one task."""

    metric: str  # the name of its damage
    names: list[str]  # of the outputs that it reads

    def reads(self, name: str) -> bool:
        return name in self.names

    def weight(self, expected: Outputs) -> int:
        """How much this batch counts in the mean of the damage."""
        first = expected[self.names[0]]
        return len(first) if first.dim() else 1

    @abstractmethod
    def damage(self, found: Outputs, expected: Outputs) -> float:
        """On one batch. Lower is better, and small damages from independent causes add up."""

    def probe(self, outputs: Outputs, generator: torch.Generator) -> Tensor | None:
        """See `Metric.probe`."""
        return None

    def count(self, found: Outputs, expected: Outputs) -> Sums:
        """What `conclude` needs from one batch, as sums."""
        return {}

    @abstractmethod
    def conclude(self, damage: float, sums: Sums, errors: dict[str, float]) -> Finding:
        """`errors` has the relative error of each output that it reads."""


def verdict_of(is_kept: bool) -> Verdict:
    """Ask whether a figure is good, not whether it is bad, so that NaN counts as a collapse."""
    return "kept" if is_kept else "collapsed"


def signed_sum(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """With random signs. The square of its change is, on average, the sum of the squares of the tensor's changes."""
    signs = torch.randint(2, tensor.shape, generator=generator, device=generator.device, dtype=torch.int8) * 2 - 1
    return (tensor.nan_to_num(0, 0, 0) * signs.to(tensor.device)).sum()
