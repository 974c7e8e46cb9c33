"""Regression, and any output that serves no task that we know: judged by its error."""

from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from .judge import Finding, Judge, Sums, signed_sum, verdict_of
from .outputs import Outputs

MAX_ERROR = 0.5
LARGE_ERROR = 0.25
NOTABLE_ERROR = 0.1
MIN_SAME = 0.7

_HIDDEN_BY_THE_MEAN = "The error of {} is small beside its mean, but over half of how much it varies. Use more bits."
_LEAST_NUMBERS = 8
_MAX_TARGETS = 64
_LEAST_VARIATION = 1e-5  # less is the rounding of a constant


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

    def count(self, found: Outputs, expected: Outputs) -> Sums:
        sums: Sums = {}
        for name in self.names:
            values = expected[name].nan_to_num(0, 0, 0).cpu().double()
            sums |= _moments(name, values)
            if values.dim() == 2 and values.shape[1] <= _MAX_TARGETS:
                for index, column in enumerate(values.T):
                    sums |= _moments(f"{name}[{index}]", column)
        return sums

    def conclude(self, damage: float, sums: Sums, errors: dict[str, float]) -> Finding:
        if not errors:
            return Finding("unknown")
        if not all(error <= MAX_ERROR for error in errors.values()):
            return Finding("collapsed")
        if flat := [name for name, error in errors.items() if _is_lost_in_its_mean(name, error, sums)]:
            return Finding("unknown", warnings=[_HIDDEN_BY_THE_MEAN.format(flat[0])])
        far = [f"Over {LARGE_ERROR:.0%} off: {name}." for name, error in errors.items() if error > LARGE_ERROR]
        return Finding("kept", warnings=far[:3])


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


def _moments(key: str, values: Tensor) -> Sums:
    return {f"{key} count": values.numel(), f"{key} sum": float(values.sum()), f"{key} energy": energy(values)}


def _is_lost_in_its_mean(name: str, error: float, sums: Sums) -> bool:
    """Whether the error is over half of the output's deviation from its mean, where enough was seen to tell."""
    columns = [key for index in range(_MAX_TARGETS) if f"{(key := f'{name}[{index}]')} count" in sums]
    # An untrained model's columns hardly vary, so each is given a mean of its own only if the error is notable.
    parts = columns if columns and error > NOTABLE_ERROR else [name]
    if min(sums[f"{key} count"] for key in parts) < _LEAST_NUMBERS or not sums[f"{name} energy"]:
        return False
    in_the_mean = sum(sums[f"{key} sum"] ** 2 / sums[f"{key} count"] for key in parts) / sums[f"{name} energy"]
    return error > MAX_ERROR * sqrt(max(1 - in_the_mean, _LEAST_VARIATION**2))


def energy(tensor: Tensor) -> float:
    """The sum of its finite squares."""
    return float(tensor.detach().nan_to_num(0, 0, 0).square().sum())


def squared_gap(found: Tensor, expected: Tensor) -> float:
    """What only one side has counts in full. An infinity that both have, as in a mask, is no gap."""
    found, expected = found.flatten(), expected.flatten()
    common = min(len(found), len(expected))
    gap = torch.where(found[:common] == expected[:common], 0, found[:common] - expected[:common])
    return float(torch.cat([gap, found[common:], expected[common:]]).square().sum())
