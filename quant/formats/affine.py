"""MLX's own format: unsigned codes of 2 to 8 bits, with a scale and a minimum of one float type for each group."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .grid import Grid
from .layout import Layout
from .number_format import NumberFormat, Scales, as_scale
from .packing import pack_bits, unpack_bits
from .search import best_scale_and_minimum, floored


class Affine(NumberFormat):
    code_type = torch.uint8
    has_free_scale = True

    @property
    def high(self) -> int:
        return (1 << self.spec.bits) - 1

    def nearest(self, steps: Tensor) -> Tensor:
        return steps.round_().clamp_(0, self.high)

    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        least = groups.amin(2)
        covering = self._stored((groups.amax(2) - least) / self.high, least)
        if importance is None:
            return covering
        importance = floored(importance, groups)
        weights, weighing = (each.flatten(0, 1).T.contiguous() for each in (groups, importance))
        scale, minimum = best_scale_and_minimum(weights, weighing, self.nearest, self.high)
        return self.best([covering, self._stored(scale.view_as(least), minimum.view_as(least))], groups, importance)

    def grid(self, scales: Scales) -> Grid:
        return Grid(scales["scale"].float(), minimum=scales["minimum"].float())

    def pack(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        return {"codes": pack_bits(codes, self.spec.bits), **scales}

    def unpack(self, packed: Mapping[str, Tensor], layout: Layout) -> tuple[Tensor, Scales]:
        codes = unpack_bits(packed["codes"], self.spec.bits, layout.height * layout.width, signed=False)
        return codes.view(layout.height, layout.width), {name: packed[name] for name in ("scale", "minimum")}

    def _stored(self, scale: Tensor, minimum: Tensor) -> Scales:
        scale = as_scale(scale, self.spec.scale_type)
        largest = torch.finfo(scale.dtype).max
        return {"scale": scale, "minimum": minimum.clamp(-largest, largest).to(scale.dtype)}
