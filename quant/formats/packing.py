"""Numbers of a few bits as one stream of bytes, lowest bit first."""

from functools import reduce
from math import ceil

import torch
from torch import Tensor
from torch.nn import functional

_RUNS_AT_ONCE = 2**19  # of eight numbers, which fill a whole number of bytes


def pack_bits(numbers: Tensor, bits: int) -> Tensor:
    """Negative numbers are written in two's complement."""
    flat = numbers.flatten()
    if 8 % bits == 0:  # no number crosses a byte, which is several times as fast
        places = functional.pad(flat, (0, -len(flat) % (8 // bits))).to(torch.uint8).view(-1, 8 // bits).unbind(1)
        return reduce(torch.bitwise_or, ((each & (2**bits - 1)) << bits * at for at, each in enumerate(places)))
    runs = functional.pad(flat, (0, -len(flat) % 8)).view(-1, 8)
    shifts = bits * torch.arange(8, device=flat.device)
    packed = []
    for part in runs.split(_RUNS_AT_ONCE):
        words = ((part.long() & (2**bits - 1)) << shifts).sum(1, keepdim=True)
        packed.append(words.view(torch.uint8)[:, :bits].flatten())
    return torch.cat(packed)[: packed_size(len(flat), bits)]


def unpack_bits(packed: Tensor, bits: int, count: int, signed: bool) -> Tensor:
    """As int8, or as uint8 if they are not signed."""
    dtype = torch.int8 if signed else torch.uint8
    if 8 % bits == 0:
        places = [(packed << shift).view(dtype) >> (8 - bits) for shift in range(8 - bits, -1, -bits)]
        return torch.stack(places, 1).flatten()[:count]
    runs = functional.pad(packed, (0, -len(packed) % bits)).view(-1, bits)
    shifts = bits * torch.arange(8, device=packed.device)
    numbers = []
    for part in runs.split(_RUNS_AT_ONCE):
        words = functional.pad(part, (0, 8 - bits)).contiguous().view(torch.int64)
        highest_first = (words >> shifts << (8 - bits)).to(dtype)
        numbers.append(highest_first.flatten() >> (8 - bits))
    return torch.cat(numbers)[:count]


def packed_size(count: int, bits: int) -> int:
    return ceil(count * bits / 8)


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
