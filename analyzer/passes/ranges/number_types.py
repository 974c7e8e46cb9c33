"""What a tensor's dtype does to a bound."""

import math
from math import inf
from typing import NamedTuple

from .interval import ANY, UNIT, Interval

_INTEGER_LIMITS = {
    "bool": UNIT,
    "int8": Interval(-128.0, 127.0),
    "int16": Interval(-32768.0, 32767.0),
    **{f"uint{bits}": Interval(0.0, 2.0**bits - 1) for bits in (8, 16)},
}
_WIDE_UNSIGNED = ("uint32", "uint64")


class _NarrowFloat(NamedTuple):
    digits: int  # binary, with the leading one
    smallest: float
    largest: float

    def ceiling(self, number: float) -> float:
        """The nearest value at or above the number."""
        if abs(number) > self.largest:
            return inf if number > 0 else -self.largest
        step = max(2.0 ** (math.frexp(number)[1] - self.digits), self.smallest)
        return math.ceil(number / step) * step


_NARROW_FLOATS = {
    "bfloat16": _NarrowFloat(8, 2.0**-133, 3.38e38),
    "float16": _NarrowFloat(11, 2.0**-24, 65504.0),
    "float8_e4m3fn": _NarrowFloat(4, 2.0**-9, 448.0),
    "float8_e5m2": _NarrowFloat(3, 2.0**-16, 57344.0),
}


def as_dtype(interval: Interval, dtype: str | None) -> Interval:
    """What is left of a bound once the result is stored: integers are rounded, and narrow or unsigned ones wrap."""
    if dtype is None or "float" in dtype:
        return interval
    if dtype == "bool" or "complex" in dtype:
        return _INTEGER_LIMITS.get(dtype, ANY)
    limits = Interval(0.0) if dtype in _WIDE_UNSIGNED else _INTEGER_LIMITS.get(dtype, ANY)
    return interval.whole() if interval.whole() | limits == limits else limits


def after_cast(interval: Interval, dtype: str | None) -> Interval:
    """A cast to a narrow float rounds by far more than float32 does, so the bound is rounded outwards too."""
    if dtype is None:  # scripted code does not show what it casts to
        return ANY
    if "float" not in dtype or dtype in ("float32", "float64"):
        return interval
    if dtype not in _NARROW_FLOATS:
        return ANY
    ceiling = _NARROW_FLOATS[dtype].ceiling
    return Interval(-ceiling(-interval.low), ceiling(interval.high))
