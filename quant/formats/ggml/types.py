"""Each of ggml's types: its codes, and the order of its bytes."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..fp4 import codes_of, nibbles_of
from ..layout import bands
from ..mxfp4 import mxfp4_values
from ..number_format import Scales
from .blocks import Block, SuperBlock
from .stripes import Bits, in_order, in_runs, unweave, weave, whole

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # of IQ4_NL and IQ4_XS

_SCALE, _MINIMUM = whole("scale"), whole("minimum")
_NIBBLES = in_runs("codes", 0, 4, run=16, total=32)
_FIFTH_BITS = in_order("codes", 4, 5)
_MXFP4 = (whole("exponent"), *_NIBBLES)

_FIRST, _LAST = slice(0, 4), slice(4, 8)
_SIX_BIT_MULTIPLES = (
    [Bits("scale_multiple", 0, 6, _FIRST), Bits("scale_multiple", 4, 6, _LAST)],
    [Bits("minimum_multiple", 0, 6, _FIRST), Bits("minimum_multiple", 4, 6, _LAST)],
    [Bits("scale_multiple", 0, 4, _LAST), Bits("minimum_multiple", 0, 4, _LAST)],
)


class Q8_0(Block):
    low, high = -127, 127
    stripes = (_SCALE, whole("codes"))

    def peak_codes(self) -> list[float]:
        return [127, 126, 125, 124]


class Q4_0(Block):
    low, high = -8, 7
    stripes = (_SCALE, *_NIBBLES)


class Q4_1(Block):
    low, high = 0, 15
    stripes = (_SCALE, _MINIMUM, *_NIBBLES)


class Q5_0(Block):
    low, high = -16, 15
    stripes = (_SCALE, _FIFTH_BITS, *_NIBBLES)


class Q5_1(Block):
    low, high = 0, 31
    stripes = (_SCALE, _MINIMUM, _FIFTH_BITS, *_NIBBLES)


class Q2_K(SuperBlock):
    low, high, multiples = 0, 3, (0, 15)
    stripes = (
        [Bits("scale_multiple", 0, 4), Bits("minimum_multiple", 0, 4)],
        *in_runs("codes", 0, 2, run=32, total=256),
        _SCALE,
        _MINIMUM,
    )


class Q3_K(SuperBlock):
    low, high, multiples = -4, 3, (-32, 31)
    stripes = (
        *in_runs("codes", 2, 3, run=32, total=256),
        *in_runs("codes", 0, 2, run=32, total=256),
        *in_runs("scale_multiple", 0, 4, run=8, total=16),
        *in_runs("scale_multiple", 4, 6, run=4, total=16),
        _SCALE,
    )


class Q4_K(SuperBlock):
    low, high, multiples = 0, 15, (0, 63)
    stripes = (_SCALE, _MINIMUM, *_SIX_BIT_MULTIPLES, *in_runs("codes", 0, 4, run=32, total=256))


class Q5_K(SuperBlock):
    low, high, multiples = 0, 31, (0, 63)
    stripes = (
        _SCALE,
        _MINIMUM,
        *_SIX_BIT_MULTIPLES,
        *in_runs("codes", 4, 5, run=32, total=256),
        *in_runs("codes", 0, 4, run=32, total=256),
    )


class Q6_K(SuperBlock):
    low, high, multiples = -32, 31, (-128, 127)
    stripes = (
        *in_runs("codes", 0, 4, run=64, total=256),
        *in_runs("codes", 4, 6, run=32, total=256),
        whole("scale_multiple"),
        _SCALE,
    )


class NonLinear(Block):
    """Sixteen levels that lie closer together near zero, where most weights are. A block stores their indices."""

    low, high = LEVELS[0], LEVELS[-1]

    def nearest(self, steps: Tensor) -> Tensor:
        halves = steps.clamp_(self.low, self.high).sub_(self.low).mul_(2).int()
        return _level_of_each_half_step(steps.device).index_select(0, halves.flatten()).view(steps.shape)

    def peak_codes(self) -> list[float]:
        return [*np.linspace(-104, -144, 10), *np.linspace(96, 128, 8)]

    def to_stored(self, field: str, numbers: Tensor) -> Tensor:
        if field != "codes":
            return super().to_stored(field, numbers)
        levels = torch.tensor(LEVELS, device=numbers.device)
        places = torch.bucketize(torch.arange(self.low, self.high + 1, device=numbers.device), levels).to(torch.uint8)
        return places.index_select(0, numbers.flatten().int().sub_(self.low)).view(numbers.shape)

    def from_stored(self, field: str, stored: Tensor) -> Tensor:
        if field != "codes":
            return super().from_stored(field, stored)
        levels = torch.tensor(LEVELS, dtype=torch.int8, device=stored.device)
        codes = [levels.index_select(0, stored[band].flatten().int()) for band in bands(stored)]
        return torch.cat(codes).view(stored.shape)


class IQ4_NL(NonLinear):
    stripes = (_SCALE, *_NIBBLES)


class IQ4_XS(NonLinear, SuperBlock):
    multiples = (-32, 31)
    stripes = (
        _SCALE,
        in_order("scale_multiple", 4, 6),
        in_order("scale_multiple", 0, 4),
        *in_runs("codes", 0, 4, run=16, total=256),
    )


def mxfp4_blocks(codes: Tensor, scales: Scales) -> Tensor:
    """The format `mxfp4` in ggml's order of bytes."""
    fields = {"codes": nibbles_of(codes).view(-1, 32), "exponent": scales["exponent"].reshape(-1, 1)}
    return weave(_MXFP4, fields).view(len(codes), -1)


def mxfp4_rows(blocks: Tensor) -> Tensor:
    """The values that those bytes stand for."""
    fields = unweave(_MXFP4, blocks.reshape(-1, 17), {"codes": 32, "exponent": 1})
    return mxfp4_values(codes_of(fields["codes"]), fields["exponent"]).view(len(blocks), -1)


@cache
def _level_of_each_half_step(device: torch.device) -> Tensor:
    """Levels are whole numbers, so the nearest one changes only at a multiple of a half."""
    levels = torch.tensor(LEVELS, dtype=torch.float32, device=device)
    middles = torch.arange(LEVELS[0], LEVELS[-1] + 0.5, 0.5, device=device) + 0.25
    return levels[(middles[:, None] - levels).abs().argmin(1)]
