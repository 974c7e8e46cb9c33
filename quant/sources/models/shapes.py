"""Example inputs from `--input`, such as `1x3x224x224` or `input_ids=1x16:int64`."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from analyzer import QuantplanError

MAX_ELEMENTS = 2**28

_INPUT = re.compile(r"(?:(?P<name>\w+)=)?(?P<shape>\d+(?:[x,]\d+)*)(?::(?P<dtype>\w+))?", re.ASCII)


def example_from(inputs: Sequence[str]) -> Any:
    """A tuple, or a mapping if the inputs have names."""
    names, tensors = zip(*map(_parse, inputs), strict=True)
    if not any(names):
        return tensors
    if not all(names) or len(set(names)) < len(names):
        raise QuantplanError("Give each --input a name of its own, as in input_ids=1x16:int64, or name none.")
    return dict(zip(names, tensors, strict=True))


def random_tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The same on every call. Integers are ones, which are valid both as token ids and as a mask."""
    if not dtype.is_floating_point:
        return torch.ones(shape, dtype=dtype)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def _parse(text: str) -> tuple[str | None, torch.Tensor]:
    match = _INPUT.fullmatch(text.strip())
    if not match:
        raise QuantplanError(f"Cannot read --input {text!r}. Write it like 1x3x224x224 or input_ids=1x16:int64.")
    shape = [int(size) for size in re.split("[x,]", match["shape"])]
    dtype = getattr(torch, match["dtype"] or "float32", None)
    if not isinstance(dtype, torch.dtype):
        raise QuantplanError(f"Unknown dtype {match['dtype']!r} in --input. Use float32, int64, bool or the like.")
    if not 0 < math.prod(shape) <= MAX_ELEMENTS:
        raise QuantplanError(f"--input {text} must have from 1 to {MAX_ELEMENTS:,} elements. Change its shape.")
    return match["name"], random_tensor(*shape, dtype=dtype)
