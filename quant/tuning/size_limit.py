"""Meets a limit on the size of a file that only writing it tells, by correcting the estimate after each try."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from analyzer import QuantplanError

from ..plans.plan import Plan
from ..plans.summary import in_bytes
from ..progress import Tell
from .goals import Goal

_TRIES = 4
_CLOSE_ENOUGH, _WORTH_A_TRY = 0.9, 10**6  # a share of the estimate, and the bytes that are left over


def check_weights_fit(goal: Goal, cheapest: Plan) -> None:
    if (least := cheapest.totals.bytes_after) > goal.value:
        raise QuantplanError(
            f"No plan reaches a size of {goal.value:.0f} bytes: the narrowest weights that the recipe and its target "
            f"allow take {least}, and the graph adds to that."
        )


def within_size(
    goal: Goal, cheapest: Plan, best_for: Callable[[Goal], Plan], size_of: Callable[[Plan], int], tell: Tell
) -> Plan:
    """`best_for` refuses a goal that no plan meets."""
    estimate, aim, fitting = goal.file_size, goal, None
    assert estimate
    if (excess := estimate(cheapest) - int(goal.value)) > 0:  # the estimate is generous, so that plan may still fit
        aim = replace(goal, file_size=partial(_corrected, estimate, -excess))
    for _ in range(_TRIES):
        plan = best_for(aim)
        if fitting and plan.totals.bytes_after <= fitting.totals.bytes_after:
            break
        size = size_of(plan)
        if size <= goal.value:
            fitting = plan
            if size >= _CLOSE_ENOUGH * estimate(plan) or goal.value - size < _WORTH_A_TRY:
                break
        elif fitting:
            break
        tell(f"The file came to {in_bytes(size)}, so the plan is solved again.")
        aim = replace(goal, file_size=partial(_corrected, estimate, size - estimate(plan)))
    if fitting is None:
        raise QuantplanError(f"No plan that was tried gives a file of {goal.value:.0f} bytes. Allow a larger size.")
    return fitting


def _corrected(estimate: Callable[[Plan], int], difference: int, plan: Plan) -> int:
    return estimate(plan) + difference
