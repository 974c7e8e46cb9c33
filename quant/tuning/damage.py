"""The damage that a setting would do to one layer, worked out from its curvature without running the model."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..calibration.gptq import Feedback, by_row, feedback
from ..formats.layout import Layout
from ..formats.number_format import format_of, peak_of
from ..planning.specs import WeightSpec
from .curvature import Curvature

SAMPLED_ROWS = 48


@dataclass
class InputMoments:
    """H, for the layers that read one input."""

    mean: Tensor
    rows: int  # that calibration will see

    @cached_property
    def feedback(self) -> Feedback:
        return feedback(self.mean.clone(), self.rows)


class WeightDamage:
    """Judges a setting by a few of the weight's rows: all that matter most, and a sample of the others."""

    def __init__(self, weight: Tensor, layout: Layout, curvature: Curvature, inputs: InputMoments | None) -> None:
        self._all_rows, self._inputs = layout.rows(weight).to(curvature.rows.device), inputs
        self._peak, self._all_shares = peak_of(self._all_rows), curvature.rows
        columns = torch.ones(layout.width, device=self._peak.device) if curvature.columns is None else curvature.columns
        self._columns = (columns / columns.sum().clamp(min=torch.finfo().tiny))[None]

    def of(self, spec: WeightSpec, balance: Tensor | None = None) -> float:
        inputs, number_format = self._inputs, format_of(spec)
        is_whole = spec.granularity == "tensor" or (inputs is not None and len(inputs.mean) > 1)
        rows, shares = (self._all_rows.float(), self._all_shares) if is_whole else self._sample
        importance = None
        if spec.rounding == "gptq":
            importance = torch.ones_like(self._columns) if inputs is None else by_row(inputs.feedback.energy, len(rows))
        if balance is None:
            scales = number_format.fit(rows, importance, self._peak)
        else:
            scales = number_format.fit(rows * balance, None if importance is None else importance / balance.square())
        spread = number_format.grid(scales).spread(spec.group_size, rows.shape[1], balance)
        errors = spread.values(number_format.nearest(spread.steps(rows))) - rows

        if inputs is None:
            per_row = (errors.square() * self._columns).sum(1)
        elif importance is not None:  # GPTQ makes up for all of an error but the part that its pivot counts
            per_row = (errors.square() * by_row(inputs.feedback.pivots, len(rows))).sum(1)
        else:
            grouped = errors.reshape(len(inputs.mean), -1, errors.shape[1])
            per_row = ((grouped @ inputs.mean) * grouped).sum(2).flatten().clamp(min=0)
        return float(per_row @ shares) / 2

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        """Rows drawn at even steps through their expected damage, each with the share that it stands for."""
        rows, shares = self._all_rows, self._all_shares
        sizes = rows.amax(1).maximum(-rows.amin(1)).float().square()
        expected = (shares * sizes).double().cpu()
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
