"""8-bit floats with four bits of exponent (E4M3)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .grid import Grid
from .layout import Layout
from .number_format import NumberFormat, Scales, as_scale

FP8 = torch.float8_e4m3fn
LARGEST_FP8 = 448


class Fp8(NumberFormat):
    code_type = FP8
    has_free_scale = True

    def nearest(self, steps: Tensor) -> Tensor:
        return steps.clamp_(-LARGEST_FP8, LARGEST_FP8).to(FP8).float()

    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        """A float's error is relative, so clipping would gain nothing."""
        return {"scale": as_scale(groups.abs().amax(2) / LARGEST_FP8, self.spec.scale_type)}

    def grid(self, scales: Scales) -> Grid:
        return Grid(scales["scale"].float())

    def pack(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        return {"codes": codes.flatten(), **scales}

    def unpack(self, packed: Mapping[str, Tensor], layout: Layout) -> tuple[Tensor, Scales]:
        return packed["codes"].view(layout.height, layout.width), {"scale": packed["scale"]}
