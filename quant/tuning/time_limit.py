"""Meets a limit on time, by searching for the share of MACs that may stay in float.

Time does not add up layer by layer, since conversions depend on the neighbours. So each candidate is timed whole.
"""

from collections.abc import Callable
from typing import NamedTuple

from analyzer import QuantplanError

from ..plans.plan import Plan
from ..progress import Tell
from .costs import float_macs, float_product_macs
from .goals import Goal
from .menus import Option
from .units import Unit

_TRIES = 3  # after the fastest plan
_AIM = 0.98  # of the limit, as timings are noisy
_CLOSE_ENOUGH = 0.95


class _Timed(NamedTuple):
    in_float: float  # the share of MACs that was allowed
    time: float


def within_time(
    limit: float,
    base: Plan,
    options: dict[Unit, list[Option]],
    best_for: Callable[[Goal], Plan],
    as_the_recipe: Callable[[], Plan],
    time_of: Callable[[Plan], float],
    tell: Tell,
) -> Plan:
    """Of the plans that were timed within the limit, the one with the least damage."""
    meeting: list[Plan] = []

    def tried(share: float) -> _Timed:
        return _Timed(share, timed(best_for(Goal("float_macs", share))))

    def timed(plan: Plan) -> float:
        assert plan.measured
        time = time_of(plan) if plan.totals.quantized else 1.0
        tell(f"With {plan.measured.tuned.float_macs:.0%} of its MACs in float, it takes {time:.2f} of float's time.")
        plan.measured.goal, plan.measured.budget = "max_time", limit
        plan.measured.tuned.time, plan.measured.uniform = round(time, 3), None  # a uniform plan was not timed
        if time <= limit:
            meeting.append(plan)
        return time

    least = sum(min(float_macs(unit.planned(each.setting)) for each in menu) for unit, menu in options.items())
    slow = _Timed(1, 1)
    fast = tried(1 if limit >= 1 else (least + float_product_macs(base)) / max(base.totals.macs, 1))
    if not meeting:  # tuning may have chosen slower kernels than the recipe's, for less damage
        least_time = min(fast.time, timed(as_the_recipe()), 1)
        if not meeting:
            raise QuantplanError(
                f"No plan takes {limit:g} of the float model's time here: the nearest possible is {least_time:.2f}."
            )
        return meeting[0]
    for _ in range(_TRIES):
        if fast.time >= _CLOSE_ENOUGH * min(limit, 1):
            break
        way = (_AIM * limit - fast.time) / (slow.time - fast.time)
        found = tried(fast.in_float + way * (slow.in_float - fast.in_float))
        fast, slow = (found, slow) if found.time <= limit else (fast, found)
    return min(meeting, key=lambda plan: plan.measured.tuned.damage if plan.measured else 0)
