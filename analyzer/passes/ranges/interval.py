"""Closed intervals of real numbers, and arithmetic on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import ceil, floor, inf, isfinite, isnan


@dataclass(frozen=True, slots=True)
class Interval:
    """Holds every finite element of a tensor, up to floating-point rounding."""

    low: float = -inf
    high: float = inf

    @classmethod
    def point(cls, number: float) -> Interval:
        return cls() if isnan(number) else cls(number, number)

    @property
    def single_sided(self) -> bool:
        return self.low >= 0

    def __or__(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def __add__(self, other: Interval) -> Interval:
        low, high = self.low + other.low, self.high + other.high
        return Interval(-inf if isnan(low) else low, inf if isnan(high) else high)

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low)

    def __sub__(self, other: Interval) -> Interval:
        return self + -other

    def __mul__(self, other: Interval) -> Interval:
        # Zero times infinity is zero here, since infinity stands for "large" and is never reached.
        corners = [a * b if a and b else 0.0 for a in (self.low, self.high) for b in (other.low, other.high)]
        return Interval(min(corners), max(corners))

    def __abs__(self) -> Interval:
        return Interval(max(self.low, -self.high, 0.0), max(-self.low, self.high))

    def reciprocal(self) -> Interval:
        if self.low < 0 < self.high or self.low == self.high == 0:
            return Interval()
        if self.high <= 0:
            return -(-self).reciprocal()
        return Interval(1 / self.high, 1 / self.low if self.low else inf)

    def maximum(self, other: Interval) -> Interval:
        return Interval(max(self.low, other.low), max(self.high, other.high))

    def minimum(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), min(self.high, other.high))

    def whole(self) -> Interval:
        """Holds these numbers however they are rounded to integers."""
        low = float(floor(self.low)) if isfinite(self.low) else self.low
        return Interval(low, float(ceil(self.high)) if isfinite(self.high) else self.high)

    def map(self, rising: Callable[[float], float]) -> Interval:
        return Interval(rising(self.low), rising(self.high))

    def __str__(self) -> str:
        return f"[{self.low + 0.0:.4g}, {self.high + 0.0:.4g}]"


ANY = Interval()
ZERO = Interval(0.0, 0.0)
ONE = Interval(1.0, 1.0)
UNIT = Interval(0.0, 1.0)
SIGNED_UNIT = Interval(-1.0, 1.0)
NON_NEGATIVE = Interval(0.0, inf)


def hull(intervals: Iterable[Interval]) -> Interval:
    """The smallest interval that holds them all. Nothing is claimed about none."""
    items = list(intervals) or [ANY]
    return Interval(min(item.low for item in items), max(item.high for item in items))
