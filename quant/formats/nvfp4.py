"""NVFP4: 4-bit floats, an 8-bit float scale for every 16, and one float32 that divides all the scales."""

import torch
from torch import Tensor

from .fp4 import LARGEST_FP4, Fp4
from .fp8 import FP8, LARGEST_FP8
from .grid import TINY, Grid
from .number_format import Scales

_LEAST_SCALE = torch.finfo(FP8).smallest_normal * torch.finfo(FP8).eps
_PEAK_STEPS = (LARGEST_FP4, 6.5, 7.0, 5.5, 5.0, 4.5, 4.0)  # where a group's largest weight may land


class Nvfp4(Fp4):
    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        divisor = LARGEST_FP8 * LARGEST_FP4 / peak.clamp(min=TINY)
        reach = groups.abs().amax(2)
        candidates = [
            {"scale": nvfp4_scales(reach / steps, divisor), "global_scale": divisor}
            for steps in _PEAK_STEPS[: 1 if importance is None else None]
        ]
        return candidates[0] if importance is None else self.best(candidates, groups, importance)

    def grid(self, scales: Scales) -> Grid:
        return Grid(scales["scale"].float() / scales["global_scale"])


def nvfp4_scales(wanted: Tensor, divisor: Tensor) -> Tensor:
    """The 8-bit floats that come nearest to the wanted scales, once they are divided."""
    return (wanted * divisor).clamp(_LEAST_SCALE, LARGEST_FP8).to(FP8)
