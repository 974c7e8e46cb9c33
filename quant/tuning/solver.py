"""Picks one option per unit by integer programming: a multiple-choice knapsack."""

import ctypes
import os
from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
import scipy
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

Table = Sequence[Sequence[float]]  # by unit, then by option

_GAP, _GAP_WITH_LIMITS = 1e-3, 5e-3
_TOLERANCE = 1e-6  # the solver's, as a share of a budget
_MAX_NODES = 2000  # a limit on time would make the plan depend on the machine
_SCALE = 1e4  # the solver's tolerances are absolute
_HIGHS_PRINTS = np.lib.NumpyVersion(scipy.__version__) >= "1.17.0"


def solve(values: Table, costs: Table, budget: float) -> list[int] | None:
    """The options with the least total value whose costs add up to at most `budget`. None if there are none."""
    spare = budget - sum(map(min, costs))
    if spare < 0:
        return None
    fronts = [_front(*each, spare) for each in zip(values, costs, strict=True)]
    cheapest = [front[0] for front in fronts]
    entries = [(unit, option) for unit, front in enumerate(fronts) for option in front]
    # Measured from each unit's best, totals are small, and so the solver's relative gap is too.
    value = np.array([values[unit][option] - values[unit][fronts[unit][-1]] for unit, option in entries], float)
    cost = np.array([costs[unit][option] - costs[unit][cheapest[unit]] for unit, option in entries], float)
    owner = np.array([unit for unit, _ in entries])
    if cost[value == 0].sum() <= spare:
        return [front[-1] for front in fronts]

    best = cost == 0
    one_each = LinearConstraint(csr_array((np.ones(len(owner)), (owner, np.arange(len(owner))))), 1, 1)
    room = _SCALE
    for _ in range(8):  # values span many powers of ten, so each answer sets the scale for a finer one
        known = value[best].sum()
        result = _quiet_milp(
            np.minimum(value / known, 2) * _SCALE,
            integrality=np.ones(len(owner)),
            bounds=Bounds(0, 1),
            constraints=[one_each, LinearConstraint(cost / spare * _SCALE, ub=room)],
            options={"mip_rel_gap": _GAP, "node_limit": _MAX_NODES},
        )
        if result.x is None:
            break
        found = result.x > 0.5
        if cost[found].sum() > spare:  # within the solver's tolerance, but not within the budget
            room *= 1 - 1e-5
            continue
        best = found if value[found].sum() < known else best
        if value[best].sum() > known / _SCALE:
            break
    return [option for (_, option), taken in zip(entries, best, strict=True) if taken]


def solve_with_limits(
    values: Table, costs: Table, budget: float, loads: Sequence[Table], start: Sequence[int], price: float
) -> list[int]:
    """The same, where each table of `loads` should add up to at most 1, and what is over has a price.

    That price is in multiples of the total value of `start`, which fits the budget.
    """
    entries = [(unit, option) for unit, row in enumerate(values) for option in range(len(row))]
    value, cost, *load = (np.array([each[u][o] for u, o in entries], float) for each in (values, costs, *loads))
    owner, excesses = np.array([unit for unit, _ in entries]), len(load)
    one_each = csr_array((np.ones(len(owner)), (owner, np.arange(len(owner)))), (len(values), len(owner) + excesses))
    rows = np.block([[cost / budget, np.zeros(excesses)], [np.array(load), -np.eye(excesses)]]) * _SCALE
    known = sum(row[option] for row, option in zip(values, start, strict=True))
    result = _quiet_milp(
        np.append(np.minimum(value / known, _SCALE), [price] * excesses) * _SCALE,
        integrality=np.append(np.ones(len(owner)), np.zeros(excesses)),
        bounds=Bounds(0, np.append(np.ones(len(owner)), [inf] * excesses)),
        constraints=[LinearConstraint(one_each, 1, 1), LinearConstraint(rows, ub=_SCALE * (1 - _TOLERANCE))],
        options={"mip_rel_gap": _GAP_WITH_LIMITS, "node_limit": _MAX_NODES},
    )
    if result.x is None or cost[found := result.x[: len(owner)] > 0.5].sum() > budget:  # nothing else fits
        return list(start)
    return [option for (_, option), taken in zip(entries, found, strict=True) if taken]


def along_hull(values: Table, costs: Table, budget: float) -> list[int]:
    """A quick answer that is nearly as good: takes the steps that gain most for their cost, while they fit."""
    steps, chosen = [], []
    for unit, (value, cost) in enumerate(zip(values, costs, strict=True)):
        front = _front(value, cost, inf)
        chosen.append(at := front[0])
        while later := front[front.index(at) + 1 :]:
            gain, option = max(((value[at] - value[each]) / (cost[each] - cost[at]), each) for each in later)
            steps.append((gain, unit, at, option))
            at = option
    spare = budget - sum(map(min, costs))
    for _, unit, start, end in sorted(steps, key=lambda step: -step[0]):
        if chosen[unit] == start and (extra := costs[unit][end] - costs[unit][start]) <= spare:
            chosen[unit], spare = end, spare - extra
    return chosen


def _front(values: Sequence[float], costs: Sequence[float], spare: float) -> list[int]:
    """The options that can be afforded and that no other beats, cheapest first."""
    front: list[int] = []
    for option in sorted(range(len(values)), key=lambda option: (costs[option], values[option])):
        if not front or (values[option] < values[front[-1]] and costs[option] - costs[front[0]] <= spare):
            front.append(option)
    return front


def _quiet_milp(*args: Any, **kwargs: Any) -> Any:
    """Since scipy 1.17, HiGHS writes a debugging line to standard output from C.

    Only turning off its presolve and sub-MIP heuristics stops that, and then some answers are far worse.
    """
    if not _HIGHS_PRINTS:
        return milp(*args, **kwargs)
    flush = ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush  # C buffers what goes to a file or a pipe
    with open(os.devnull, "wb") as nowhere:
        flush(None)
        kept = os.dup(1)
        try:
            os.dup2(nowhere.fileno(), 1)
            return milp(*args, **kwargs)
        finally:
            flush(None)
            os.dup2(kept, 1)
            os.close(kept)
