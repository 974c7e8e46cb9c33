"""Error-compensated rounding: the GPTQ method of Frantar et al., 2022.

A layer's columns are rounded one at a time, and each makes up for the errors so far, as far as their inputs correlate.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .quantizers import TINY, WeightQuantizer, limits, to_codes

_BLOCK = 64  # columns whose errors reach the later ones in one matrix product
_CLIPS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
_MAX_CLIPPED_BITS = 6
_MAX_MIRRORED_BITS = 3  # wider weights can go to runtimes that want positive scales


@dataclass(frozen=True)
class Feedback:
    """How errors pass between columns. The first axis counts a convolution's groups."""

    energy: Tensor  # the mean square of each column's input
    order: Tensor  # the columns, loudest first
    carry: Tensor  # [group, i, j]: the share of the i-th error that the j-th column takes on


def feedback(moments: Tensor, rows: int) -> Feedback:
    """From the mean of x xᵀ over so many input rows."""
    energy = moments.diagonal(0, 1, 2).clone()
    backwards = energy.mean(0).argsort(stable=True)
    matrix = moments[:, backwards][:, :, backwards]
    # Few rows show correlations that are not there, so they get more damping. Outlier channels must not set it.
    typical = energy.minimum(energy.quantile(0.9, 1, keepdim=True)).mean(1, keepdim=True)
    scarcity = energy.shape[1] / rows
    damping = min(0.01 + 0.3 * scarcity * (1 + scarcity), 2.0) * typical + 1e-3 * energy[:, backwards] + TINY
    while True:
        matrix.diagonal(0, 1, 2).add_(damping)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if not failed.any():
            break
        damping = 10 * damping  # float32 was not enough
    # With H = U Uᵀ and U upper triangular, U is the feedback itself, and no inverse is needed.
    upper = lower.flip(1, 2)
    return Feedback(energy, backwards.flip(0), upper.div_(upper.diagonal(0, 1, 2).clone()[:, None]))


@torch.no_grad()
def round_weight(quantizer: WeightQuantizer, weight: Tensor, inputs: Feedback | None) -> None:
    """Chooses the quantizer's scales and, if the layer's inputs are known, its codes."""
    rows = quantizer.layout.rows(weight).float()
    quantizer.fit(weight)
    if quantizer.spec.bits <= _MAX_CLIPPED_BITS:
        _clip(quantizer, rows, inputs)
    if inputs is not None:
        quantizer.set_codes(weight, _codes(quantizer, rows, inputs))


def _clip(quantizer: WeightQuantizer, rows: Tensor, inputs: Feedback | None) -> None:
    """Gives up the largest weights for finer steps. Clipping is a bias and hurts more than noise does."""
    spec, covering = quantizer.spec, quantizer.scale
    steps = rows / quantizer.steps()
    energy = rows.new_ones(1, 1) if inputs is None else inputs.energy
    if quantizer.balance is not None:
        energy = energy / quantizer.balance.square()

    def by_scale(values: Tensor) -> Tensor:
        """[..., weights that share a scale]"""
        size = spec.group_size if spec.group_size and covering.shape[1] > 1 else values.numel() // covering.numel()
        padded = functional.pad(values, (0, -values.shape[1] % size)) if covering.shape[1] > 1 else values
        return padded.reshape(*covering.shape, size)

    importance = by_scale(energy.repeat_interleave(len(rows) // len(energy), 0).expand_as(rows))
    steps = by_scale(steps)
    low, high = limits(spec)
    sign = torch.ones_like(covering)
    if spec.bits <= _MAX_MIRRORED_BITS:  # the grid has one more code below zero, so the largest weight goes there
        sign = torch.where(steps.amax(2) > -steps.amin(2), -sign, sign)
        steps = steps * sign[..., None]
    shares = torch.tensor([1.0, *(clip * high / (-0.5 - low) for clip in _CLIPS)], device=rows.device)
    power, errors = 3 if spec.bits < 4 else 2.5, []  # squares would clip too much
    for share in shares:
        scaled = steps / share
        errors.append(to_codes(scaled, spec).sub_(scaled).abs_().pow_(power).mul_(importance).sum(2) * share**power)
    quantizer.set_scale(covering * sign * shares[torch.stack(errors).argmin(0)])


def _codes(quantizer: WeightQuantizer, rows: Tensor, inputs: Feedback) -> Tensor:
    groups, width = inputs.energy.shape

    def by_column(matrix: Tensor) -> Tensor:
        return matrix.expand_as(rows).reshape(groups, -1, width).transpose(1, 2)[:, inputs.order].contiguous()

    weights, steps = by_column(rows), by_column(quantizer.steps())
    codes, errors = torch.empty_like(weights), torch.empty_like(weights)
    for start in range(0, width, _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = torch.baddbmm(weights[:, block], inputs.carry[:, :start, block].mT, errors[:, :start])
        carry = inputs.carry[:, block, block].mT.contiguous()
        for offset in range(wanted.shape[1]):
            row, column = slice(offset, offset + 1), slice(start + offset, start + offset + 1)
            value = torch.baddbmm(wanted[:, row], carry[:, row, :offset], errors[:, start : column.start])
            codes[:, column] = code = to_codes(value.div_(steps[:, column]), quantizer.spec)
            torch.addcmul(weights[:, column], code, steps[:, column], value=-1, out=errors[:, column])
    return codes[:, inputs.order.argsort()].transpose(1, 2).reshape(rows.shape)
