"""How a layer's input channels correlate, and so how an error in one column of its weight can pass to the others."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..formats.grid import TINY
from ..formats.layout import Layout

# Damping is a share of the typical input energy. Few rows show correlations that are not there, so they get more.
_LEAST_DAMPING = 0.01  # the paper's
_DAMPING_PER_SCARCITY = 0.3
_MOST_DAMPING = 2.0
_OWN_DAMPING = 1e-3  # of each column's own energy, which keeps an outlier's row solvable in float32
_TYPICAL_QUANTILE = 0.9  # louder columns count as this one, so that outliers do not set the damping


@dataclass(frozen=True)
class Feedback:
    """For one order of the columns. The first axis counts a convolution's groups."""

    pivots: Tensor  # of each column: the part of its input's energy that the later turns cannot make up for
    order: Tensor  # the columns, loudest first. Those that are rounded together stay together.
    carry: Tensor  # [group, i, j]: the share of the i-th error that the j-th column takes on


class Correlations:
    def __init__(self, moments: Tensor, rows: float) -> None:
        """`moments` is [group, width, width]: the mean of x xᵀ over so many independent input rows."""
        self._moments, self._energy = moments, moments.diagonal(0, 1, 2).clone()
        self._damping = _damping(self._energy, rows)
        self._feedbacks: dict[tuple[int, tuple[int, ...]], Feedback] = {}

    @property
    def groups(self) -> int:
        return len(self._moments)

    def importance(self, layout: Layout) -> Tensor:
        """How a search for scales weighs each column's error, in a shape that broadcasts over the weight's rows."""
        return by_row(layout.in_order(self._energy), layout.height)

    def output_error(self, errors: Tensor, layout: Layout) -> Tensor:
        """The mean square that each row's errors add to its output."""
        grouped = errors[:, self._columns(layout).argsort()].reshape(self.groups, -1, layout.width)
        return (grouped @ self._moments).mul_(grouped).sum(2).flatten()

    def feedback(self, layout: Layout, together: int = 1) -> Feedback:
        """With the columns numbered as the layout has them."""
        if (key := (together, layout.runs)) not in self._feedbacks:
            self._feedbacks[key] = self._feedback(self._columns(layout), together)
        return self._feedbacks[key]

    def factor(self, columns: Tensor | None = None, dampings: float = 1) -> Tensor:
        """The lower triangle L for which L Lᵀ is the damped moments of these columns, or of all."""
        damping = dampings * (self._damping if columns is None else self._damping[:, columns])
        failed = torch.empty(self.groups, dtype=torch.int32, device=damping.device)
        while True:
            # It is symmetric, and LAPACK works in place on a matrix that is stored by column.
            matrix = (self._moments.clone() if columns is None else self._moments[:, columns[:, None], columns]).mT
            matrix.diagonal(0, 1, 2).add_(damping)
            torch.linalg.cholesky_ex(matrix, out=(matrix, failed))
            if not failed.any():
                return matrix
            damping = 10 * damping  # float32 was not enough

    def _columns(self, layout: Layout) -> Tensor:
        """The input that each of its columns reads."""
        return layout.in_order(torch.arange(layout.width, device=self._energy.device)[None])[0]

    def _feedback(self, columns: Tensor, together: int) -> Feedback:
        energy = self._energy[:, columns]
        turns = energy.mean(0).view(-1, together).sum(1).argsort(stable=True).flip(0)
        order = torch.arange(len(columns), device=columns.device).view(-1, together)[turns].flatten()
        # With H = U Uᵀ and U upper triangular, U is the feedback itself, once each turn's own part is divided out.
        upper = self.factor(columns[order.flip(0)]).flip(1, 2).contiguous()
        tiles = upper.view(self.groups, len(turns), together, len(turns), together)
        own = tiles.diagonal(0, 1, 3).movedim(3, 1).clone()
        if together == 1:  # the same, in place
            carry = upper.div_(own.flatten(1)[:, None])
        else:
            carry = torch.einsum("grtj,gtjk->grtk", tiles.flatten(1, 2), own.inverse()).flatten(2)
        return Feedback(own.square().sum(3).flatten(1)[:, order.argsort()].minimum(energy + TINY), order, carry)


def _damping(energy: Tensor, rows: float) -> Tensor:
    typical = energy.minimum(energy.quantile(_TYPICAL_QUANTILE, 1, keepdim=True)).mean(1, keepdim=True)
    scarcity = energy.shape[1] / rows
    share = min(_LEAST_DAMPING + _DAMPING_PER_SCARCITY * scarcity * (1 + scarcity), _MOST_DAMPING)
    return share * typical + _OWN_DAMPING * energy + TINY


def by_row(per_group: Tensor, height: int) -> Tensor:
    """A figure for each column of each convolution group, in a shape that broadcasts over the weight's rows."""
    return per_group if len(per_group) == 1 else per_group.repeat_interleave(height // len(per_group), 0)
