"""Error-compensated rounding: the GPTQ method of Frantar et al., 2022.

A layer's columns are rounded in turn, as many at a time as its format rounds together. Each makes up for the errors so
far, as far as their inputs correlate.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..formats.grid import Grid
from ..formats.number_format import NumberFormat
from .feedback import Feedback

_BLOCK = 64  # columns whose errors reach the later ones in one matrix product


def compensating_codes(
    parts: Sequence[tuple[Tensor, Grid]], number_format: NumberFormat, feedback: Feedback
) -> list[Tensor]:
    """The codes, as floats, of some matrices that read one input. Each comes with a grid that broadcasts over it."""
    (groups, width), together = feedback.pivots.shape, number_format.together

    def by_column(matrices: Iterable[Tensor]) -> Tensor:
        """[group, column, row], with the columns in the order in which they are rounded."""
        return torch.cat([each.reshape(groups, -1, width)[..., feedback.order].mT for each in matrices], 2).contiguous()

    # Counted from the value of code zero, a weight is `code * scale` in every format. Its error takes its place.
    errors = by_column(rows.float() - spread.values(spread.scale.new_zeros(1, 1)) for rows, spread in parts)
    scales = by_column(spread.scale.expand_as(rows) for rows, spread in parts)
    codes, pivots = torch.empty_like(errors), feedback.pivots[:, feedback.order, None]
    for start in range(0, width, _BLOCK):
        block = slice(start, start + _BLOCK)
        weights, carry = errors[:, block].clone(), feedback.carry[:, block, block].mT.contiguous()
        wanted = torch.baddbmm(weights, feedback.carry[:, :start, block].mT, errors[:, :start])
        block_errors, divisors = errors[:, block].zero_(), torch.where(scales[:, block] == 0, 1, scales[:, block])
        # The error in a column's code counts by its scale, which differs from its neighbours' under a balance.
        importance = pivots[:, block] * (divisors / divisors[:, :1]).square_() if together > 1 else pivots[:, block]
        pieces = wanted, carry, weights, scales[:, block], divisors, codes[:, block], block_errors
        columns = zip(*(each.split(together, 1) for each in pieces), importance.mT.split(together, 2), strict=True)
        for target, shares, weight, scale, divisor, code, error, counts in columns:
            steps = torch.div(target.baddbmm_(shares, block_errors), divisor, out=code).mT
            if (nearest := number_format.nearest_by(steps, counts)) is not steps:
                steps.copy_(nearest)
            torch.addcmul(weight, code, scale, value=-1, out=error)
    by_part = codes[:, feedback.order.argsort()].split([len(rows) // groups for rows, _ in parts], 2)
    return [each.mT.reshape(-1, width) for each in by_part]
