import os
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quant.tuning.solver import solve, solve_with_limits

OPTION = st.tuples(st.floats(-9, 3).map(lambda power: 10**power), st.integers(0, 10**9))
# scipy 1.17.1 prints on four in a hundred such problems, and with these three seeds.
NOISY_PROBLEMS = """
import numpy as np
from quant.tuning.solver import solve

bits = np.array([2.5, 3.5, 4.25, 4.5, 5.5, 6.5, 8.5, 16])
for seed in (37, 60, 76):
    random = np.random.default_rng(seed)
    sizes = random.integers(10**3, 10**7, (40, 1))
    values = 10 ** random.uniform(-4, 0, (40, 1)) * 4**-bits * random.uniform(0.7, 1.3, (40, 8))
    solve(values.tolist(), (sizes * bits).tolist(), 5 * sizes.sum())
print("after")
"""


@given(st.lists(st.lists(OPTION, min_size=1, max_size=4), min_size=1, max_size=5), st.floats(0, 1))
def test_agrees_with_trying_everything(units, share):
    values, costs = ([[option[side] for option in unit] for unit in units] for side in (0, 1))
    budget = share * sum(map(max, costs))
    totals = [tuple(map(sum, zip(*choice, strict=True))) for choice in product(*units)]
    best = min((value for value, cost in totals if cost <= budget), default=None)
    choice = solve(values, costs, budget)
    assert (choice is None) == (best is None)
    if choice:
        value, cost = map(sum, zip(*(unit[index] for unit, index in zip(units, choice, strict=True)), strict=True))
        assert cost <= budget
        assert value <= best * 1.002


def test_a_budget_is_met_to_the_last_bit():
    values, costs = [[1, 0], [2, 0]], [[0, 10**12], [0, 10**12 + 1]]
    assert solve(values, costs, 2 * 10**12) == [0, 1]
    assert solve(values, costs, 2 * 10**12 + 1) == [1, 1]


def test_the_solver_prints_nothing_and_gives_standard_output_back():
    """In a process of its own, since C keeps what it prints to a pipe until the process ends."""
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    assert subprocess.check_output([sys.executable, "-c", NOISY_PROBLEMS], env=buffered, text=True) == "after\n"


@pytest.mark.parametrize("seed", range(20))
def test_with_limits_it_finds_what_trying_every_choice_finds(seed):
    random = np.random.default_rng(seed)
    values, costs, *loads = random.uniform(0.05, 0.4, (4, 5, 3)) * np.array([1, 100, 1.2, 1.2])[:, None, None]
    budget = costs.mean(1).sum()
    start = solve(values, costs, budget)

    def total(table, choice):
        return table[range(5), list(choice)].sum()

    def merit(choice):
        return total(values, choice) / total(values, start) + 3 * sum(max(total(each, choice) - 1, 0) for each in loads)

    found = solve_with_limits(values, costs, budget, loads, start, 3)
    best = min(merit(each) for each in product(range(3), repeat=5) if total(costs, each) <= budget)
    assert total(costs, found) <= budget and merit(found) == pytest.approx(best, rel=0.005)
