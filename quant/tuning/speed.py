"""Puts a price on time, where the target knows what its kernels take."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..plans.plan import Plan
from ..targets import TARGETS
from .menus import Option
from .units import Unit

Times = NDArray[np.float64]  # one for each kind of work, such as reading a prompt and generating

# A price is the share of all damage that is given for the same share of the time.
_LEAST_PRICE, _MOST_PRICE, _PRICE_STEP = 0.25, 12.0, 1.04


class Speed:
    """`plan` has the size that the result will have, and `choice` is its option for each unit."""

    def __init__(
        self, options: dict[Unit, list[Option]], plan: Plan, choice: Sequence[int], max_slowdown: float
    ) -> None:
        self._times = [np.array([unit.times(each.setting) for each in menu]) for unit, menu in options.items()]
        self._limits = (1 + max_slowdown) * np.array(TARGETS[plan.target].usual_times(plan))
        self._scale = self.of(choice).clip(min=1)
        self._prices = np.full(len(self._limits), _LEAST_PRICE)

    def of(self, choice: Sequence[int]) -> Times:
        return np.sum([times[index] for times, index in zip(self._times, choice, strict=True)], 0)

    def is_too_slow(self, choice: Sequence[int], beside: Sequence[int]) -> bool:
        """Whether it is over the limit, and slower than the other."""
        return bool((self.of(choice) > np.maximum(self._limits, self.of(beside))).any())

    def prices(self) -> list[list[float]]:
        """Of each option's time, as shares of all damage."""
        return [(times @ (self._prices / self._scale)).tolist() for times in self._times]

    def raise_prices(self, best_choice: Callable[[], Sequence[int]]) -> Sequence[int]:
        """Until the best choice is within the limits, or more speed is too dear. Returns that choice."""
        while (are_low := (self.of(choice := best_choice()) > self._limits) & (self._prices < _MOST_PRICE)).any():
            self._prices[are_low] *= _PRICE_STEP
        return choice
