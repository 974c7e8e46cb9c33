"""Splits a layer's rows into the two halves whose agreement tells how far to aim.

Copies agree on their noise too. So a row's half follows from the content of its sample, and near copies share one.
"""

import torch
from torch import Tensor
from torch.nn import functional

from analyzer.capture.inputs import Arguments, sample_count, tensors_in


def sides_of(batch: Arguments) -> Tensor:
    """For each sample, on which side of a fixed random plane it lies."""
    samples = sample_count(batch)
    distances = torch.zeros(samples)
    for tensor in (each for each in tensors_in((batch.args, batch.kwargs)) if each.numel()):
        values = torch.real(tensor.to_dense()).cpu().float().reshape(samples, -1)
        normal = torch.randn(values.shape[1], generator=torch.Generator().manual_seed(0))
        distances += (functional.normalize(values - values.mean(1, keepdim=True)) @ normal).nan_to_num()
    return distances > 0


def halves_of(rows: int, sides: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' numbers. A sample's earlier rows go to its own side, and its later ones to the other."""
    parts = torch.arange(rows) * 2 * len(sides) // rows
    is_first = sides[parts // 2] ^ (parts % 2 == 1)
    return is_first.nonzero()[:, 0], (~is_first).nonzero()[:, 0]
