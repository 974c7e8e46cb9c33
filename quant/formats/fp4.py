"""4-bit floats (E2M1): the codes that MXFP4 and NVFP4 share."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .fp8 import FP8
from .layout import Layout, bands
from .number_format import NumberFormat, Scales
from .packing import pack_bits, unpack_bits

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LARGEST_FP4 = MAGNITUDES[-1]

_SIGN = 8


class Fp4(NumberFormat):
    code_type = FP8

    def nearest(self, steps: Tensor) -> Tensor:
        return nearest_fp4(steps)

    def pack(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        return {"codes": pack_bits(nibbles_of(codes), 4), **scales}

    def unpack(self, packed: Mapping[str, Tensor], layout: Layout) -> tuple[Tensor, Scales]:
        nibbles = unpack_bits(packed["codes"], 4, layout.height * layout.width, signed=False).view(layout.height, -1)
        return codes_of(nibbles), {name: tensor for name, tensor in packed.items() if name != "codes"}


def nearest_fp4(steps: Tensor) -> Tensor:
    """In place. The codes are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart. A tie goes to the even one."""
    size = steps.clamp_(-LARGEST_FP4, LARGEST_FP4).abs()
    spacing = size.div_(2).floor_().clamp_(0.5, 2)
    return steps.div_(spacing).round_().mul_(spacing)


def codes_of(nibbles: Tensor) -> Tensor:
    values = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], device=nibbles.device)
    return torch.cat([values[nibbles[band].long()].to(FP8) for band in bands(nibbles)])


def nibbles_of(codes: Tensor) -> Tensor:
    """The four bits of each code: its sign, then the index of its magnitude."""
    magnitudes = torch.tensor(MAGNITUDES, device=codes.device)
    nibbles = torch.empty(codes.shape, dtype=torch.uint8, device=codes.device)
    for band in bands(codes):
        values = codes[band].float()
        nibbles[band] = torch.bucketize(values.abs(), magnitudes) + _SIGN * values.signbit()
    return nibbles
