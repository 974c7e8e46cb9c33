"""The damage that a setting would do to one layer, worked out from its curvature without running the model."""

from functools import cached_property

import torch
from torch import Tensor

from ..formats.grid import Grid
from ..formats.layout import Layout
from ..formats.number_format import format_of, peak_of
from ..formats.tensor import fit_scales
from ..plans.specs import WeightSpec
from ..rounding.feedback import Correlations, by_row
from ..rounding.gptq import compensating_codes
from .curvature import Curvature

SAMPLED_ROWS = 32

# With fewer bits, the errors that GPTQ passes on push weights past the ends of their grid, and so grow. Those settings
# are scored by really rounding the rows, where the others' errors are taken to be those of the nearest codes.
_LEAST_FINE_BITS = 4


class WeightDamage:
    """Judges a setting by a few of the weight's rows: all that matter most, and a sample of the others.

    Without a curvature, it gives the error in the layer's own output. `inputs` must come from other data than the
    curvature, since GPTQ does better on the data that it was fitted to.
    """

    def __init__(
        self, weight: Tensor, layout: Layout, curvature: Curvature | None, inputs: Correlations | None
    ) -> None:
        self._all_rows, self._layout, self._inputs, self._peak = layout.rows(weight), layout, inputs, peak_of(weight)
        self._mixtures = curvature.mixtures.to(weight.device) if curvature else None
        self._all_shares = (curvature.shares if curvature else torch.ones(layout.height)).to(weight.device)
        self._has_groups = (curvature and len(curvature.rows) > 1) or (inputs and inputs.groups > 1)

    def of(self, spec: WeightSpec, balance: Tensor | None = None) -> float:
        is_whole = spec.granularity == "tensor" or self._has_groups
        rows, shares = (self._all_rows.float(), self._all_shares) if is_whole else self._sample
        inputs, number_format = self._inputs if spec.rounding == "gptq" else None, format_of(spec)
        spread = self._fitted(rows, spec, balance)
        if inputs and spec.bits < _LEAST_FINE_BITS:
            feedback = inputs.feedback(self._layout, number_format.together)
            [codes] = compensating_codes([(rows, spread)], number_format, feedback)
            return float(self._damage_of(spread.values(codes) - rows) @ shares) / 2
        errors = spread.values(number_format.nearest(spread.steps(rows))) - rows
        per_row = (errors.square() * by_row(self._after_gptq, len(rows))).sum(1) if inputs else self._damage_of(errors)
        return float(per_row @ shares) / 2

    def _fitted(self, rows: Tensor, spec: WeightSpec, balance: Tensor | None) -> Grid:
        importance = None
        if spec.rounding == "gptq":
            importance = self._inputs.importance(self._layout) if self._inputs else torch.ones_like(rows[:1])
        scales = fit_scales(rows, spec, balance, importance, self._peak)
        return format_of(spec).grid(scales).spread(spec.group_size, rows.shape[1], balance)

    def _damage_of(self, errors: Tensor) -> Tensor:
        """Of each row."""
        if self._mixtures is not None:
            grouped = errors.reshape(len(self._mixtures), -1, errors.shape[1])
            return (grouped @ self._mixtures.mT).square().sum(2).flatten()
        return self._inputs.output_error(errors, self._layout) if self._inputs else errors.square().sum(1)

    @cached_property
    def _after_gptq(self) -> Tensor:
        """For each column, what a rounding error of one costs after the later columns have made up for it."""
        assert self._inputs
        feedback = self._inputs.feedback(self._layout)
        if self._mixtures is None:
            return feedback.pivots
        left = torch.linalg.solve_triangular(feedback.carry, self._mixtures[..., feedback.order].mT, upper=True)
        return left.square().sum(2)[:, feedback.order.argsort()]

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        """Rows drawn at even steps through their expected damage, each with the share that it stands for."""
        rows, shares = self._all_rows, self._all_shares
        sizes = rows.amax(1).maximum(-rows.amin(1)).float().square()
        expected = (shares * sizes).cpu().double()
        if len(rows) <= SAMPLED_ROWS or not expected.any():
            return rows[:SAMPLED_ROWS].float(), shares[:SAMPLED_ROWS]
        step = expected.sum() / SAMPLED_ROWS
        draws = torch.searchsorted(expected.cumsum(0), (torch.arange(SAMPLED_ROWS) + 0.5) * step)
        chosen, times = draws.unique(return_counts=True)
        stands_for = (times * step / expected[chosen]).float().to(rows.device)
        return rows[chosen].float(), shares[chosen] * stands_for


def input_damage(rounded: Tensor, data: Tensor, gradient: Tensor, channel_axis: int) -> float:
    """Each token's error counts as a whole, since clipping moves many of its channels the same way."""
    return float(((rounded - data).float() * gradient.float()).sum(channel_axis).square().sum()) / 2
