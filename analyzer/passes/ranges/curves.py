"""Tight bounds for an activation function that a model spells out, such as `x * sigmoid(x)`.

Plain intervals forget that both factors are the same x. Cutting x's range into pieces and bounding
each piece with the same rules is just as sound, and finds the lower bound of any such spelling.
"""

import heapq
from functools import lru_cache
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

from .interval import Interval, hull
from .rules import POINTWISE, Operands

_CUTS = (-inf, -1e4, -16.0, -4.0, 0.0, 4.0, 16.0, 1e4, inf)
_BISECTIONS = 200
MAX_SIZE = 24


class Curve(NamedTuple):
    """An expression in one tensor x. The empty curve is x itself."""

    op: str = ""
    args: tuple[tuple[str, Any], ...] = ()  # each a Curve, a number or a setting
    size: int = 0


@lru_cache(maxsize=256)
def bound(curve: Curve, x: Interval) -> Interval:
    cuts = [x.low, *(cut for cut in _CUTS if x.low < cut < x.high), x.high]
    pieces = [_piece(curve, low, high) for low, high in pairwise(cuts)]
    heapq.heapify(pieces)
    for _ in range(_BISECTIONS):
        _, _, low, high = pieces[0]
        middle = (low + high) / 2
        if not low < middle < high:
            break
        heapq.heapreplace(pieces, _piece(curve, low, middle))
        heapq.heappush(pieces, _piece(curve, middle, high))
    return hull(Interval(low, high) for low, high, _, _ in pieces)


def _piece(curve: Curve, low: float, high: float) -> tuple[float, float, float, float]:
    x = Interval(low, high)

    def measure(arg: Any) -> Interval:
        if not isinstance(arg, Curve):
            return Interval.point(float(arg))
        return POINTWISE[arg.op](Operands(dict(arg.args), measure)) if arg.op else x

    result = measure(curve)
    return result.low, result.high, low, high
