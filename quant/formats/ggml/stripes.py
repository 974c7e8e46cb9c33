"""Where each bit of a ggml block lies. One description serves both packing and unpacking."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Bits(NamedTuple):
    """Bits `low` up to `high` of some numbers in one of a block's fields."""

    field: str
    low: int = 0
    high: int = 8
    numbers: slice = slice(None)

    @property
    def width(self) -> int:
        return self.high - self.low

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1


Stripe = Sequence[Bits]  # a run of bytes. Each takes one number from every part, from its lowest bit up.


def whole(field: str) -> Stripe:
    return [Bits(field)]


def in_order(field: str, low: int, high: int) -> Stripe:
    """Neighbouring numbers share a byte."""
    parts = 8 // (high - low)
    return [Bits(field, low, high, slice(part, None, parts)) for part in range(parts)]


def in_runs(field: str, low: int, high: int, run: int, total: int) -> list[Stripe]:
    """Numbers that are `run` apart share a byte, so that one shift of a vector gives a run of neighbours."""
    parts = 8 // (high - low)
    runs = [Bits(field, low, high, slice(start, start + run)) for start in range(0, total, run)]
    return [runs[first : first + parts] for first in range(0, len(runs), parts)]


def in_a_row(parts: Iterable[Bits]) -> list[Stripe]:
    """Single numbers, each right after the last, wherever the bytes end."""
    stripes: list[list[Bits]] = []
    free = 0
    for part in parts:
        while part.width:
            if not free:
                stripes.append([])
                free = 8
            taken = min(free, part.width)
            stripes[-1].append(part._replace(high=part.low + taken))
            part, free = part._replace(low=part.low + taken), free - taken
    return list(stripes)


def weave(stripes: Sequence[Stripe], fields: Mapping[str, Tensor]) -> Tensor:
    """Blocks of bytes, from fields of uint8. All have one row for each block."""
    woven = []
    for stripe in stripes:
        run, shift = torch.tensor(0, dtype=torch.uint8), 0
        for bits in stripe:
            run = run | (fields[bits.field][:, bits.numbers] >> bits.low & bits.mask) << shift
            shift += bits.width
        woven.append(run)
    return torch.cat(woven, 1)


def unweave(stripes: Sequence[Stripe], blocks: Tensor, lengths: Mapping[str, int]) -> dict[str, Tensor]:
    """The fields that were woven, given how many numbers each has in a block."""
    fields = {name: blocks.new_zeros(len(blocks), length) for name, length in lengths.items()}
    start = 0
    for stripe in stripes:
        shift = 0
        for bits in stripe:
            numbers = fields[bits.field][:, bits.numbers]
            stop = start + numbers.shape[1]
            numbers |= (blocks[:, start:stop] >> shift & bits.mask) << bits.low
            shift += bits.width
        start = stop
    return fields
