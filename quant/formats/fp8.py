"""8-bit floats with four bits of exponent (E4M3)."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from .grid import Grid
from .layout import Layout
from .number_format import NumberFormat, Scales, as_scale

if TYPE_CHECKING:
    from ..plans.specs import WeightSpec

FP8 = torch.float8_e4m3fn
LARGEST_FP8 = 448


class Fp8(NumberFormat):
    code_type = FP8

    def __init__(self, spec: "WeightSpec") -> None:
        super().__init__(spec)
        self.has_free_scale = spec.block_height == 1  # training would give each row of a block its own

    def nearest(self, steps: Tensor) -> Tensor:
        return steps.clamp_(-LARGEST_FP8, LARGEST_FP8).to(FP8).float()

    def fit(self, rows: Tensor, importance: Tensor | None = None, peak: Tensor | None = None) -> Scales:
        """Each row of a block has the block's scale, until it is packed."""
        scale, height = super().fit(rows, importance, peak)["scale"], self.spec.block_height
        blocks = functional.pad(scale, (0, 0, 0, -len(scale) % height)).unflatten(0, (-1, height))
        return {"scale": blocks.amax(1).repeat_interleave(height, 0)[: len(scale)]}

    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        """A float's error is relative, so clipping would gain nothing."""
        return {"scale": as_scale(groups.abs().amax(2) / LARGEST_FP8, self.spec.scale_type)}

    def grid(self, scales: Scales) -> Grid:
        return Grid(scales["scale"].float())

    def pack(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        return {"codes": codes.flatten(), "scale": scales["scale"][:: self.spec.block_height].contiguous()}

    def unpack(self, packed: Mapping[str, Tensor], layout: Layout) -> tuple[Tensor, Scales]:
        scale = packed["scale"].repeat_interleave(self.spec.block_height, 0)[: layout.height]
        return packed["codes"].view(layout.height, layout.width), {"scale": scale}
