"""Error-compensated rounding: the GPTQ method of Frantar et al., 2022.

A layer's columns are rounded one at a time, and each makes up for the errors so far, as far as their inputs correlate.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..formats.grid import TINY, Grid
from ..formats.layout import Layout, bands
from ..formats.number_format import NumberFormat, Scales, format_of
from ..formats.tensor import QuantizedTensor
from ..plans.specs import WeightSpec

_BLOCK = 64  # columns whose errors reach the later ones in one matrix product
_ELEMENTS_AT_ONCE = 2**24

# Damping is a share of the typical input energy. Few rows show correlations that are not there, so they get more.
_LEAST_DAMPING = 0.01  # the paper's
_DAMPING_PER_SCARCITY = 0.3
_MOST_DAMPING = 2.0
_OWN_DAMPING = 1e-3  # of each column's own energy, which keeps an outlier's row solvable in float32
_TYPICAL_QUANTILE = 0.9  # louder columns count as this one, so that outliers do not set the damping


@dataclass(frozen=True)
class Feedback:
    """How errors pass between columns. The first axis counts a convolution's groups."""

    energy: Tensor  # the mean square of each column's input
    pivots: Tensor  # the part of that energy that the later columns cannot make up for
    order: Tensor  # the columns, loudest first
    carry: Tensor  # [group, i, j]: the share of the i-th error that the j-th column takes on

    def for_layout(self, layout: Layout) -> "Feedback":
        """With the columns numbered as that has them."""
        columns = layout.in_order(torch.arange(len(self.order), device=self.order.device)[None])[0]
        return Feedback(self.energy[:, columns], self.pivots[:, columns], columns.argsort()[self.order], self.carry)


def feedback(moments: Tensor, rows: int) -> Feedback:
    """From the mean of x xᵀ over so many input rows, which is used up."""
    energy = moments.diagonal(0, 1, 2).clone()
    backwards = energy.mean(0).argsort(stable=True)
    moments.copy_(moments[:, backwards[:, None], backwards])
    lower = _factor(moments, _damping(energy, rows)[:, backwards])
    order, places = backwards.flip(0), backwards.argsort()
    roots = lower.diagonal(0, 1, 2).clone()
    # With H = U Uᵀ and U upper triangular, U is the feedback itself, and no inverse is needed.
    carry = moments.copy_(lower.div_(roots[:, None]).flip(1, 2))
    return Feedback(energy, roots.square()[:, places].minimum(energy), order, carry)


def _damping(energy: Tensor, rows: int) -> Tensor:
    typical = energy.minimum(energy.quantile(_TYPICAL_QUANTILE, 1, keepdim=True)).mean(1, keepdim=True)
    scarcity = energy.shape[1] / rows
    share = min(_LEAST_DAMPING + _DAMPING_PER_SCARCITY * scarcity * (1 + scarcity), _MOST_DAMPING)
    return share * typical + _OWN_DAMPING * energy + TINY


def _factor(matrix: Tensor, damping: Tensor) -> Tensor:
    while True:
        matrix.diagonal(0, 1, 2).add_(damping)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if not failed.any():
            return lower  # type: ignore[no-any-return]
        damping = 10 * damping  # float32 was not enough


def by_row(per_group: Tensor, height: int) -> Tensor:
    """A figure for each column of each convolution group, in a shape that broadcasts over the weight's rows."""
    return per_group if len(per_group) == 1 else per_group.repeat_interleave(height // len(per_group), 0)


def round_compensating(
    weight: Tensor, spec: WeightSpec, layout: Layout, scales: Scales, balance: Tensor | None, inputs: Feedback
) -> QuantizedTensor:
    rows, number_format = layout.rows(weight), format_of(spec)
    codes, grid = torch.empty(rows.shape, dtype=number_format.code_type, device=rows.device), number_format.grid(scales)
    for band in bands(rows, _ELEMENTS_AT_ONCE) if len(inputs.carry) == 1 else [slice(None)]:
        spread = grid.band(band).spread(spec.group_size, layout.width, balance)
        codes[band] = _codes(rows[band].float(), spread, number_format, inputs)
    return QuantizedTensor(spec, layout, codes, scales, balance)


def _codes(rows: Tensor, spread: Grid, number_format: NumberFormat, inputs: Feedback) -> Tensor:
    groups, width = inputs.energy.shape

    def by_column(matrix: Tensor) -> Tensor:
        """[group, column, row], with the columns in the order in which they are rounded."""
        return matrix.expand_as(rows).reshape(groups, -1, width).mT[:, inputs.order].contiguous()

    # Counted from the value of code zero, a weight is `code * scale` in every format.
    origin = spread.values(rows.new_zeros(1, 1))
    weights, scales = by_column(rows - origin), by_column(spread.scale)
    divisors = torch.where(scales == 0, 1, scales)
    codes, errors = torch.empty_like(weights), torch.empty_like(weights)
    for start in range(0, width, _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = torch.baddbmm(weights[:, block], inputs.carry[:, :start, block].mT, errors[:, :start])
        carry = inputs.carry[:, block, block].mT.contiguous()
        block_errors = errors[:, block].zero_()
        parts = wanted, carry, *(each[:, block] for each in (weights, scales, divisors, codes, errors))
        columns = zip(*(each.split(1, 1) for each in parts), strict=True)
        for target, shares, weight, scale, divisor, code, error in columns:
            code.copy_(number_format.nearest(torch.baddbmm(target, shares, block_errors).div_(divisor)))
            torch.addcmul(weight, code, scale, value=-1, out=error)
    return codes[:, inputs.order.argsort()].mT.reshape(rows.shape)
