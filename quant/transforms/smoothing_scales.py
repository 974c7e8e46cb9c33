"""SmoothQuant's formula."""

import torch
from torch import Tensor

_QUIETEST_INPUT = 1 / 4  # of the median channel: one that was quieter in calibration may not stay so
_SMALLEST_WEIGHT = 1e-4  # of the largest column: this bounds the scale of a pruned one


def smoothing_scales(input_peaks: Tensor, weight_peaks: Tensor, alpha: float) -> Tensor:
    """For each channel, what to divide the input by and multiply the weights by, given their largest magnitudes."""
    is_live = input_peaks > 0
    if not is_live.any() or not weight_peaks.any():
        return torch.ones_like(input_peaks)
    inputs = input_peaks.clamp_min(_QUIETEST_INPUT * input_peaks[is_live].median())
    weights = weight_peaks.clamp_min(_SMALLEST_WEIGHT * weight_peaks.max())
    scales = inputs**alpha / weights ** (1 - alpha)
    # A dead channel is left alone, unless its weights would then be the largest, and coarsen all the others.
    largest_weight = (weights * scales)[is_live].max()
    return torch.where(is_live, scales, (largest_weight / weights).clamp_max(1))
