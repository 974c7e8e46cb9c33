"""Integers of 2 to 8 bits, symmetric or with a zero point."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .grid import Grid
from .layout import Layout
from .number_format import NumberFormat, Scales, as_scale
from .packing import pack_bits, unpack_bits

if TYPE_CHECKING:
    from ..plans.specs import WeightSpec

REDUCED_CODE = 64  # the largest for which two products with a byte add up within 16 bits

_CLIP_COUNT = 8  # how many shares of a range a search lets the codes cover, from the whole down
_CLIP_STEP = 0.1
_GROUP_CLIP_STEP = 0.35  # in codes
_MAX_CLIPPED_BITS = 6
_MAX_MIRRORED_BITS = 3  # wider weights can go to runtimes that want positive scales


class Integer(NumberFormat):
    has_free_scale = True

    def __init__(self, spec: "WeightSpec") -> None:
        super().__init__(spec)
        half: int = 2 ** (spec.bits - 1)
        self.low, self.high = (-REDUCED_CODE, REDUCED_CODE) if spec.is_reduced else (-half, half - 1)
        self.error_power = 3.0 if spec.bits < 4 else 2.5  # clipping is a bias, and squares would allow too much of it
        # A small group has no far outlier, and gains more from a scale that happens to suit its few weights.
        step = min(_CLIP_STEP, _GROUP_CLIP_STEP / half) if spec.group_size else _CLIP_STEP
        self._clips = [1 - count * step for count in range(_CLIP_COUNT)]

    def nearest(self, steps: Tensor) -> Tensor:
        return steps.round_().clamp_(self.low, self.high)

    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        least, most = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        if importance is None or self.spec.bits > _MAX_CLIPPED_BITS:
            return self._covering(least, most) if self.spec.asymmetric else self._symmetric(least, most, False)[0]
        if self.spec.asymmetric:
            return self.best([self._covering(least * clip, most * clip) for clip in self._clips], groups, importance)
        return self.best(self._symmetric(least, most, True), groups, importance)

    def grid(self, scales: Scales) -> Grid:
        return Grid(scales["scale"].float(), scales["zero"].float() if "zero" in scales else None)

    def pack(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        zero = {"zero": self._packed(scales["zero"])} if "zero" in scales else {}
        return {"codes": self._packed(codes), "scale": scales["scale"], **zero}

    def unpack(self, packed: Mapping[str, Tensor], layout: Layout) -> tuple[Tensor, Scales]:
        scales = {"scale": packed["scale"]}
        if self.spec.asymmetric:
            scales["zero"] = self._unpacked(packed["zero"], *packed["scale"].shape)
        return self._unpacked(packed["codes"], layout.height, layout.width), scales

    def _symmetric(self, least: Tensor, most: Tensor, is_searched: bool) -> list[Scales]:
        reach = most.maximum(-least).abs()  # of minus zero
        if is_searched and self.spec.bits <= _MAX_MIRRORED_BITS:
            reach = torch.where(most > -least, -reach, reach)  # there is one more code below zero
        scales = [reach / self.high]
        if is_searched:
            scales += [reach * clip / (self.high + 0.5) for clip in self._clips]
        return [{"scale": as_scale(scale, self.spec.scale_type)} for scale in scales]

    def _covering(self, least: Tensor, most: Tensor) -> Scales:
        scale = as_scale((most - least) / (self.high - self.low), self.spec.scale_type)
        return {"scale": scale, "zero": self.nearest(self.low - least / scale.float()).to(torch.int8)}

    def _packed(self, numbers: Tensor) -> Tensor:
        return numbers.flatten() if self.spec.bits == 8 else pack_bits(numbers, self.spec.bits)

    def _unpacked(self, packed: Tensor, height: int, width: int) -> Tensor:
        numbers = packed if self.spec.bits == 8 else unpack_bits(packed, self.spec.bits, height * width, signed=True)
        return numbers.view(height, width)
