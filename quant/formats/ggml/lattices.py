"""ggml's types of 1.6 to 3.4 bits, in which four or eight weights round together to a point of a codebook."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from ..grid import TINY, Grid
from ..number_format import Scales
from ..packing import pack_bits, unpack_bits
from ..search import floored
from .blocks import SuperBlock, half
from .codebooks import Codebook, points_of
from .stripes import Bits, in_a_row, in_order, whole

_SIGNS_IN_A_BYTE = 8
_LEANING = 0.25  # toward the larger of two multiples, since clipped weights pass their errors on
_SHIFT = 0.125  # the 1-bit types move all their points by this, up or down


class Lattice(SuperBlock):
    """A group's scale is an odd multiple of the block's: `scale * (2 * scale_multiple + 1) * step`."""

    together = 8
    multiples = (0, 15)
    step: float
    usual_code: float  # the root mean square of the codes that suit normal weights, with room for error feedback

    def points(self) -> Tensor:
        return points_of(type(self).__name__)

    def nearest(self, steps: Tensor) -> Tensor:
        return self.nearest_by(steps, steps.new_ones(1))

    def nearest_by(self, steps: Tensor, importance: Tensor) -> Tensor:
        return _codebook(self, steps.device).nearest(steps, importance.expand_as(steps))

    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        """Error feedback moves the weights before they are rounded, so a closer search would gain nothing."""
        wanted = self.search(groups, floored(importance, groups)).scale / self.step
        unit = half(wanted.unflatten(1, (-1, self.group_count)).amax(2) / (2 * self.multiples[1] + 1))
        multiples = Grid(self._spread(unit)).steps(wanted).sub_(1).div_(2).add_(_LEANING).round_()
        return {"scale": unit, "scale_multiple": multiples.clamp_(*self.multiples).to(torch.int8)}

    def search(self, groups: Tensor, importance: Tensor) -> Grid:
        """Each trial rounds a group under one scale, and least squares then gives the best scale for those codes."""
        weighed = groups * importance
        typical = ((groups * weighed).sum(2) / importance.sum(2)).sqrt_() / self.usual_code
        best, most = typical, torch.zeros_like(typical)
        for trial in (typical, groups.abs().amax(2) / self.high):
            codes = self.nearest_by(groups / trial.clamp(min=TINY)[..., None], importance)
            overlap = (codes * weighed).sum(2).clamp_(min=0)
            slope = overlap / codes.square_().mul_(importance).sum(2).clamp_(min=TINY)
            best, most = torch.where(slope * overlap > most, slope, best), most.maximum(slope * overlap)
        return Grid(best)

    def grid(self, scales: Scales) -> Grid:
        return Grid(self._spread(scales["scale"]) * (2 * scales["scale_multiple"] + 1) * self.step)

    def fields(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        numbers = _codebook(self, codes.device).numbers_of(codes)
        stored = {name: each.contiguous().view(torch.uint8) for name, each in scales.items()}
        return stored | {"point": (numbers & 255).to(torch.uint8), "page": (numbers >> 8).to(torch.uint8)}

    def from_fields(self, fields: Mapping[str, Tensor]) -> tuple[Tensor, Scales]:
        numbers = fields["page"].short() << 8 | fields["point"]
        scales = {"scale": fields["scale"].view(torch.float16)}
        scales |= {name: fields[name].view(torch.int8) for name in ("scale_multiple", "is_lowered") if name in fields}
        return _codebook(self, numbers.device).codes_of(numbers), scales

    def field_lengths(self) -> dict[str, int]:
        """A point's number is its `page` of 256, and its place there."""
        points = self.spec.width_step // self.points().shape[1]
        return {"point": points, "page": points, "scale": 2, "scale_multiple": self.group_count}


class Signed(Lattice):
    """The codebook has only magnitudes, and the signs are stored beside them."""

    has_even_signs = False  # seven are stored for eight weights, so the count of negative ones must be even

    def nearest_by(self, steps: Tensor, importance: Tensor) -> Tensor:
        signs = torch.ones_like(steps).copysign_(steps)
        if self.has_even_signs:
            signs = self._made_even(signs, steps.abs(), importance)
        return super().nearest_by(steps * signs, importance).mul_(signs)

    def _made_even(self, signs: Tensor, sizes: Tensor, importance: Tensor) -> Tensor:
        """Turns the sign that costs least to turn."""
        costs = sizes * (sizes + 2 * float(self.points().min())) * importance
        runs = signs.reshape(-1, _SIGNS_IN_A_BYTE)
        cheapest = costs.reshape(runs.shape).argmin(1, keepdim=True)
        return runs.scatter(1, cheapest, runs.gather(1, cheapest) * runs.prod(1, keepdim=True)).reshape_as(signs)

    def fields(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        return super().fields(codes.abs(), scales) | {"signs": pack_bits(codes < 0, 1)}

    def from_fields(self, fields: Mapping[str, Tensor]) -> tuple[Tensor, Scales]:
        sizes, scales = super().from_fields(fields)
        is_negative = unpack_bits(fields["signs"].flatten(), 1, sizes.numel(), signed=False).view(-1, _SIGNS_IN_A_BYTE)
        if self.has_even_signs:
            is_negative[:, -1] = is_negative.sum(1, dtype=torch.uint8) & 1
        return torch.where(is_negative.view(sizes.shape).bool(), -sizes, sizes), scales

    def field_lengths(self) -> dict[str, int]:
        return super().field_lengths() | {"signs": self.spec.width_step // _SIGNS_IN_A_BYTE}


@cache
def _codebook(lattice: Lattice, device: torch.device) -> Codebook:
    return Codebook(lattice.points().to(device))


def _one(field: str, number: int, bits: int, low: int = 0) -> Bits:
    return Bits(field, low, low + bits, slice(number, number + 1))


def _four(field: str, group: int, bits: int) -> list[Bits]:
    return [_one(field, number, bits) for number in range(4 * group, 4 * group + 4)]


def _signs_and_multiple(group: int) -> list[Bits]:
    return [*_four("signs", group, 7), _one("scale_multiple", group, 4)]


class IQ2_XXS(Signed):
    low, high, step, usual_code, has_even_signs = -43, 43, 1 / 8, 17.0, True
    stripes = (
        whole("scale"),
        *in_a_row(bits for group in range(8) for bits in (*_four("point", group, 8), *_signs_and_multiple(group))),
    )


class IQ2_XS(Signed):
    low, high, step, usual_code, has_even_signs = -43, 43, 1 / 8, 17.0, True
    stripes = (
        whole("scale"),
        *in_a_row(
            bits for at in range(32) for bits in (_one("point", at, 8), _one("page", at, 1), _one("signs", at, 7))
        ),
        in_order("scale_multiple", 0, 4),
    )


class IQ2_S(Signed):
    low, high, step, usual_code = -43, 43, 1 / 8, 17.0
    stripes = (whole("scale"), whole("point"), whole("signs"), in_order("page", 0, 2), in_order("scale_multiple", 0, 4))


class IQ3_XXS(Signed):
    low, high, step, usual_code, has_even_signs = -62, 62, 1 / 4, 23.0, True
    stripes = (
        whole("scale"),
        whole("point"),
        *in_a_row(bits for group in range(8) for bits in _signs_and_multiple(group)),
    )


class IQ3_S(Signed):
    together = 4
    low, high, step, usual_code = -15, 15, 1.0, 6.0
    stripes = (whole("scale"), whole("point"), in_order("page", 0, 1), whole("signs"), in_order("scale_multiple", 0, 4))


class IQ1_S(Lattice):
    """Each group's points are all moved up or down."""

    multiples = (0, 7)
    low, high, step, usual_code = -1, 1, 1.0, 0.6
    stripes = (
        whole("scale"),
        whole("point"),
        *in_a_row(
            bits
            for group in range(8)
            for bits in (*_four("page", group, 3), _one("scale_multiple", group, 3), _one("is_lowered", group, 1))
        ),
    )

    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        is_lowered = (groups * floored(importance, groups)).sum(2) < 0
        return super().fit_groups(groups, importance, peak) | {"is_lowered": is_lowered.to(torch.int8)}

    def grid(self, scales: Scales) -> Grid:
        return Grid(super().grid(scales).scale, zero=_SHIFT * (2 * scales["is_lowered"].float() - 1))

    def field_lengths(self) -> dict[str, int]:
        return super().field_lengths() | {"is_lowered": self.group_count}


class IQ1_M(Lattice):
    """Each point is moved by itself, so the codebook has it twice. Codes count in shifts, which keeps them whole."""

    multiples = (0, 7)
    low, high, step, usual_code = -9, 9, _SHIFT, 5.0
    stripes = (
        whole("point"),
        in_order("page", 0, 4),
        *in_a_row(
            bits
            for part in range(4)
            for bits in (*_four("scale_multiple", part, 3), _one("scale", part // 2, 4, low=4 * (part % 2)))
        ),
    )

    def points(self) -> Tensor:
        unmoved = super().points() * round(1 / _SHIFT)
        return torch.cat([unmoved + 1, unmoved - 1])
