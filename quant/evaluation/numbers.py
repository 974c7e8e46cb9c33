"""Regression, and any output that serves no task that we know: judged by its error."""

from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from .judge import Finding, Judge, Sums, signed_sum, verdict_of
from .outputs import Outputs

MAX_ERROR = 0.5
LARGE_ERROR = 0.25
MIN_SAME = 0.7


@dataclass
class Numbers(Judge):
    """The damage is the mean over the outputs of each one's squared error, relative to its own size."""

    names: list[str]
    metric = "squared error"

    def damage(self, found: Outputs, expected: Outputs) -> float:
        errors = [squared_gap(found[name], expected[name]) / (energy(expected[name]) or 1) for name in self.names]
        return sum(errors) / len(errors)

    def probe(self, outputs: Outputs, generator: torch.Generator) -> Tensor:
        parts = []
        for name in self.names:
            tensor = outputs[name].float()
            parts.append(signed_sum(tensor, generator) * sqrt(2 / (energy(tensor) or 1) / len(self.names)))
        return torch.stack(parts).sum()

    def conclude(self, damage: float, sums: Sums, errors: dict[str, float]) -> Finding:
        if not errors:
            return Finding("unknown")
        far = [f"Over {LARGE_ERROR:.0%} off: {name}." for name, error in errors.items() if error > LARGE_ERROR]
        return Finding(verdict_of(all(error <= MAX_ERROR for error in errors.values())), warnings=far[:3])


@dataclass
class Labels(Judge):
    """Whole numbers, such as the classes or tokens that a model chose itself. The damage is the share that changed."""

    names: list[str]
    metric = "changed answers"

    def damage(self, found: Outputs, expected: Outputs) -> float:
        changed = [
            float((found[name] != expected[name]).sum()) / (expected[name].numel() or 1)
            if found[name].shape == expected[name].shape
            else 1.0
            for name in self.names
        ]
        return sum(changed) / len(changed)

    def conclude(self, damage: float, sums: Sums, errors: dict[str, float]) -> Finding:
        return Finding(verdict_of(1 - damage >= MIN_SAME), {"agreement": 1 - damage})


def energy(tensor: Tensor) -> float:
    """The sum of its finite squares."""
    return float(tensor.detach().nan_to_num(0, 0, 0).square().sum())


def squared_gap(found: Tensor, expected: Tensor) -> float:
    """What only one side has counts in full. An infinity that both have, as in a mask, is no gap."""
    found, expected = found.flatten(), expected.flatten()
    common = min(len(found), len(expected))
    gap = torch.where(found[:common] == expected[:common], 0, found[:common] - expected[:common])
    return float(torch.cat([gap, found[common:], expected[common:]]).square().sum())
