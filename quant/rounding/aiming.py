"""Corrects a weight, before it is rounded, for the errors that the layers before it have made.

The layer gets X from the quantized model, and misses the float model's result by M. Least squares gives the change
that mends most of that: Δ = H⁻¹ mean(Xᵀ M), with H = mean(Xᵀ X). Much of Δ only fits the samples. So the rows are
summed in two halves, and Δ is taken only as far as the halves agree.
"""

import torch
from torch import Tensor

from ..formats.grid import TINY
from ..formats.layout import Layout, bands
from .feedback import Correlations

_DAMPINGS = 2.0  # times that of error feedback, since the misses are mostly noise


class Aim:
    def __init__(self, inputs: Correlations, halves: Tensor, is_at_output: bool) -> None:
        """`halves` is [half, group, input, miss], and adds up to mean(Xᵀ M). It is overwritten.

        M is the miss in one layer's output, or else in the input, where it serves every layer that reads that.
        """
        lower = inputs.factor(dampings=_DAMPINGS)
        self._first, self._second = (_solved(lower, half, upper=False) for half in halves)
        self._change = _solved(lower.mT, self._first + self._second, upper=True).mT
        self._is_at_output = is_at_output

    def corrected(self, weight: Tensor, layout: Layout) -> Tensor:
        """In float32."""
        plain = Layout(layout.shape, layout.summed_axes, layout.blocks)  # with the columns as the input has them
        rows = plain.rows(weight).to(torch.float32, copy=True).contiguous()
        grouped = rows.view(len(self._change), -1, layout.width)
        if self._is_at_output:
            return plain.stored(grouped.add_(self._change * self._trust()))
        change = self._change * self._trust(grouped.mT @ grouped)
        for band in bands(grouped[0]):
            grouped[:, band] += grouped[:, band] @ change
        return plain.stored(grouped)

    def _trust(self, gram: Tensor | None = None) -> Tensor:
        """The share of the change's effect that both halves show, which is the best step on new data.

        `gram` is Wᵀ W, which tells what a miss in the input does to the output.
        """
        first, second = (each if gram is None else each @ gram for each in (self._first, self._second))
        shared = (first * self._second).sum()
        whole = (first * self._first).sum() + (second * self._second).sum() + 2 * shared
        return (4 * shared / whole.clamp(min=TINY**2)).clamp(0, 1)


def _solved(triangle: Tensor, right: Tensor, upper: bool) -> Tensor:
    return torch.linalg.solve_triangular(triangle, right, upper=upper, out=right)  # type: ignore[no-any-return]
