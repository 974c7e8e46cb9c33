"""Embeddings: judged by the cosine between each vector and the float model's."""

from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from .classes import class_axis
from .judge import Finding, Judge, Sums, signed_sum, verdict_of
from .outputs import Outputs

MIN_COSINE = 0.9
LOW_COSINE = 0.98


@dataclass
class Embeddings(Judge):
    """The damage is one minus the mean cosine."""

    names: list[str]
    metric = "cosine distance"

    def damage(self, found: Outputs, expected: Outputs) -> float:
        means = [float(_distances(found[name], expected[name]).mean()) for name in self.names]
        return sum(means) / len(means)

    def probe(self, outputs: Outputs, generator: torch.Generator) -> Tensor:
        vectors = [_directions(outputs[name].float()) for name in self.names]
        return torch.stack([signed_sum(each, generator) / sqrt(len(each) * len(vectors)) for each in vectors]).sum()

    def count(self, found: Outputs, expected: Outputs) -> Sums:
        sums: Sums = {}
        for name in self.names:
            distances = _distances(found[name], expected[name])
            sums |= {f"distance of {name}": float(distances.sum()), f"vectors of {name}": len(distances)}
        return sums

    def conclude(self, damage: float, sums: Sums, errors: dict[str, float]) -> Finding:
        distances = [sums[f"distance of {name}"] / (sums[f"vectors of {name}"] or 1) for name in self.names]
        cosine = 1 - float(torch.tensor(distances).max())  # of the worst output, and NaN if any is
        warnings = [f"The embeddings have drifted, to a cosine of {cosine:.3f}."] if cosine < LOW_COSINE else []
        return Finding(verdict_of(cosine >= MIN_COSINE), {"cosine": cosine}, warnings)


def _directions(vectors: Tensor) -> Tensor:
    rows = torch.atleast_2d(vectors.movedim(class_axis(vectors), -1)).flatten(0, -2)
    return torch.nn.functional.normalize(rows, dim=-1)


def _distances(found: Tensor, expected: Tensor) -> Tensor:
    """One minus the cosine, in a form in which nothing cancels."""
    return (_directions(found) - _directions(expected)).square().sum(-1) / 2
