"""The numbers that a model wants for an image's pixels."""

import re
from typing import NamedTuple

from torch import Tensor

from analyzer import QuantplanError

from .pictures import Span

_NUMBER = r"\s*[-+]?(?:\d+(?:\.\d+)?|\.\d+)\s*"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})")
_CHANNELS = rf"{_NUMBER}(?:,{_NUMBER},{_NUMBER})?"
_MOMENTS = re.compile(f"({_CHANNELS})/({_CHANNELS})")


class Normalization(NamedTuple):
    """A pixel from 0 to 1 becomes (pixel - mean) / deviation."""

    mean: list[float]
    deviation: list[float]

    def for_channels(self, count: int) -> "Normalization":
        return Normalization(*(each if len(each) == count else [sum(each) / len(each)] * count for each in self))


def read_normalization(text: str) -> Normalization:
    if (text := str(text)).lower() == "imagenet":
        return Normalization([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    if (found := _RANGE.fullmatch(text)) and (width := float(found[2]) - float(found[1])):
        return Normalization([-float(found[1]) / width], [1 / width])
    if found := _MOMENTS.fullmatch(text):
        mean, deviation = ([float(number) for number in group.split(",")] for group in found.groups())
        if min(deviation) > 0 and all(0 <= each <= 1 for each in mean):
            return Normalization(mean, deviation)
    raise QuantplanError(
        f"Cannot read --normalize {text!r:.60}. Give imagenet, a range such as 0..1 or -1..1, or the mean and the "
        "deviation of pixels from 0 to 1, as in 0.5,0.5,0.5/0.25,0.25,0.25."
    )


def guess_from(example: Tensor, span: Span | None) -> str:
    """As --normalize would give it."""
    if example.min() < 0:
        return "imagenet"
    if example.max() <= 1 and example.is_floating_point():
        return "0..1"
    return f"{span.black:g}..{span.white:g}" if span and example.max() > 255 else "0..255"
