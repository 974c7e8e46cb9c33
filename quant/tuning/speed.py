"""What each option takes on the target, where that knows its kernels, and how much time a plan may take."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..plans.plan import Plan
from ..targets import TARGETS
from .menus import Option
from .solver import Table
from .units import Unit

# The share of all damage that is given for the same share of the time: within the limit, and to get down to it.
PRICE, PRICE_OF_EXCESS = 0.25, 12.0


class Speed:
    """`plan` has the size that the result will have. Each kind of work, such as reading a prompt, has its own limit."""

    def __init__(self, options: dict[Unit, list[Option]], plan: Plan, max_slowdown: float) -> None:
        usual = np.array(TARGETS[plan.target].usual_times(plan)).clip(min=1)
        # By unit: [option, kind of work], as shares of the usual time.
        self._times = [np.array([unit.times(each.setting) for each in menu]) / usual for unit, menu in options.items()]
        self._limit = 1 + max_slowdown

    def is_too_slow(self, choice: Sequence[int], beside: Sequence[int] | None = None) -> bool:
        """Whether it is over a limit, and slower there than the other."""
        return bool((self._of(choice) > np.maximum(self._limit, 0 if beside is None else self._of(beside))).any())

    def prices(self) -> Table:
        """Of each option's time, as shares of all damage."""
        return [(PRICE * times.sum(1)).tolist() for times in self._times]

    def loads(self) -> list[Table]:
        """For each kind of work, each option's share of the limit."""
        kinds = range(self._times[0].shape[1])
        return [[(times[:, kind] / self._limit).tolist() for times in self._times] for kind in kinds]

    def _of(self, choice: Sequence[int]) -> NDArray[np.float64]:
        return np.sum([times[index] for times, index in zip(self._times, choice, strict=True)], 0)
