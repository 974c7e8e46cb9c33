"""From each unit's options to the plan that meets a goal, checked as a whole against the uniform plans."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf, sqrt

from analyzer import QuantplanError

from ..plans.plan import Plan
from ..targets.target import WIDTHS
from .costs import weight_count
from .goals import Goal
from .menus import Option
from .solver import Table, along_hull, solve, solve_with_limits
from .speed import PRICE_OF_EXCESS, Speed
from .units import FLOAT, Unit, plan_with
from .whole_runs import WholeRuns

Choice = tuple[int, ...]  # an option for each unit

_PRICE = 0.1  # an extra must save this share of a unit's average damage; going to float, this share of all damage
_LEAST_PRICE = 1e-20
_TRIES = 6  # to meet a ceiling on the damage, or on a file's size
_CLOSE_ENOUGH = 0.8  # of the ceiling
_WORTH_CHECKING = 4  # times the ceiling, by the sum over units
_CLEAR_LEAD = 1.25  # a uniform plan that is predicted to be this much worse is not worth a costly run
_CURVE_STEPS = 10


@dataclass(frozen=True)
class Trial:
    choice: Choice
    predicted: float
    measured: float | None  # of the whole plan, on the data kept aside

    @property
    def damage(self) -> float:
        return self.predicted if self.measured is None else self.measured


class Allocator:
    """With `check_follows`, the written file will be measured, so a costly plan without a close rival is not run."""

    def __init__(
        self,
        base: Plan,
        options: dict[Unit, list[Option]],
        goal: Goal,
        runs: WholeRuns,
        max_slowdown: float,
        check_follows: bool = False,
    ) -> None:
        self._max_slowdown, self._check_follows = max_slowdown, check_follows
        self.base, self.options, self.goal, self._runs = base, options, goal, runs
        self._costs = [[goal.cost(unit, each.setting) for each in menu] for unit, menu in options.items()]
        self._damages = [[each.damage for each in menu] for menu in options.values()]

    def chosen(self, choice: Choice) -> dict[Unit, Option]:
        return {unit: menu[index] for (unit, menu), index in zip(self.options.items(), choice, strict=True)}

    def plan(self, choice: Choice) -> Plan:
        return plan_with(self.base, {unit: option.setting for unit, option in self.chosen(choice).items()})

    def predicted(self, choice: Choice) -> float:
        return _total(self._damages, choice)

    def choose(self) -> tuple[Trial, Trial | None]:
        """The best plan, and the best uniform one within the budget. The second is better only if it is too slow."""
        return self._under_ceiling() if self.goal.kind == "max_kl" else self._within_budget()

    def as_the_recipe(self) -> Trial:
        """If widths are not free."""
        return self._run(self._uniform(True, WIDTHS[-1], None))

    def curve(self) -> list[Choice]:
        """The best plans from the least budget up: to 8 bits, or to half of the MACs in float."""
        least = sum(map(min, self._costs))
        weights = weight_count(self.base)
        most = {"float_macs": self.base.totals.macs / 2, "size": weights}.get(self.goal.kind, 8 * weights)
        budgets = (least + max(most - least, 0) * (step / _CURVE_STEPS) ** 1.5 for step in range(_CURVE_STEPS + 1))
        return list(dict.fromkeys(tuple(along_hull(self._damages, self._costs, budget)) for budget in budgets))

    def _within_budget(self) -> tuple[Trial, Trial | None]:
        best = self._least_damage_that_fits()
        rivals: list[Choice] = []
        for family in self._uniform_families():
            fitting = [choice for choice in family if self._fits(choice)]
            rivals += fitting[-1:] if self.goal.frees_widths else fitting
        rivals = sorted(set(rivals), key=lambda choice: (self.predicted(choice), choice))
        speed = self._speed(best)
        too_slow = {choice for choice in rivals if speed.is_too_slow(choice, best)}
        if self._runs.are_cheap:
            solved, others = self._run(best), [self._run(choice) for choice in rivals]
        else:
            is_close = bool(rivals) and self.predicted(rivals[0]) < _CLEAR_LEAD * self.predicted(best)
            is_close = is_close and rivals[0] not in too_slow
            can_wait = self._check_follows and not (is_close and rivals[0] != best)
            solved = self._run(best, only_if_known=self._runs.scores_were_kept or can_wait)
            is_due = is_close and solved.measured is not None
            others = [self._run(choice, only_if_known=not is_due) for choice in rivals[:1]]
        uniform = min(others, key=lambda trial: trial.damage, default=None)
        if uniform is None or uniform.choice in too_slow or None in (uniform.measured, solved.measured):
            return solved, uniform
        return (uniform if uniform.damage < solved.damage else solved), uniform

    def _least_damage_that_fits(self) -> Choice:
        """A file's header depends on the plan in it, so the budget for the weights is found by turns."""
        cheapest = tuple(costs.index(min(costs)) for costs in self._costs)
        fitting, budget = [cheapest], self.goal.budget(self.plan(cheapest))
        for attempt in range(1, _TRIES + 1):
            choice = self._least_damage(max(budget, self._cost(cheapest)))
            allowed = self.goal.budget(self.plan(choice))
            if self._cost(choice) <= allowed:
                fitting.append(choice)
                if allowed <= budget or attempt > 1:
                    break
            budget = allowed - (attempt - 1) * max(self._cost(choice) - allowed, 0)
        return fitting[-1]

    def _fits(self, choice: Choice) -> bool:
        return self._cost(choice) <= self.goal.budget(self.plan(choice))

    def _under_ceiling(self) -> tuple[Trial, Trial | None]:
        """Errors do not simply add, so the bound on their sum moves until a whole run meets the ceiling."""
        ceiling, least = self.goal.value, sum(map(min, self._damages))
        bound, low, high = ceiling, 0.0, inf
        tried = []
        for _ in range(_TRIES):
            tried.append(trial := self._run(self._least_cost(max(bound, least))))
            if _CLOSE_ENOUGH * ceiling <= trial.damage <= ceiling or not trial.damage:
                break
            low, high = (bound, high) if trial.damage <= ceiling else (low, bound)
            bound = _next_bound(trial.predicted * (1 + _CLOSE_ENOUGH) / 2 * ceiling / trial.damage, low, high)
        if all(trial.damage > ceiling for trial in tried):
            tried.append(self._run(_solved(self._damages, self._costs, inf)))
        rivals = sorted((choice for family in self._uniform_families() for choice in family), key=self._cost)
        hopeful = (self._run(choice) for choice in rivals if self.predicted(choice) <= _WORTH_CHECKING * ceiling)
        uniform = next((trial for trial in hopeful if trial.damage <= ceiling), None)
        if meeting := [trial for trial in (*tried, uniform) if trial and trial.damage <= ceiling]:
            return min(meeting, key=lambda trial: (self._cost(trial.choice), trial.damage)), uniform
        nearest = min(trial.damage for trial in tried)
        raise QuantplanError(
            f"No plan keeps {self._runs.metric_name} at {ceiling:g} or less: the nearest possible is "
            f"{nearest * 1.005:.3g}. What the recipe's rules and `matmuls` quantize stays quantized."
        )

    def _run(self, choice: Choice, only_if_known: bool = False) -> Trial:
        measure = self._runs.known if only_if_known else self._runs.damage
        return Trial(choice, self.predicted(choice), measure(self.plan(choice)))

    def _cost(self, choice: Choice) -> int:
        return int(_total(self._costs, choice))

    def _least_damage(self, budget: float) -> Choice:
        rough = tuple(along_hull(self._damages, self._costs, budget))
        speed = self._speed(rough)
        priced = self._priced(rough, speed)
        best = _solved(priced, self._costs, budget)
        if not speed.is_too_slow(best):
            return best
        return tuple(solve_with_limits(priced, self._costs, budget, speed.loads(), best, PRICE_OF_EXCESS))

    def _speed(self, choice: Choice) -> Speed:
        return Speed(self.options, self.plan(choice), self._max_slowdown)

    def _least_cost(self, bound: float) -> Choice:
        choice = _solved(self._costs, self._damages, bound)
        return tuple(
            min((index for index, cost in enumerate(costs) if cost <= costs[taken]), key=priced.__getitem__)
            for priced, costs, taken in zip(self._priced(choice, self._speed(choice)), self._costs, choice, strict=True)
        )

    def _priced(self, choice: Choice, speed: Speed) -> list[list[float]]:
        """Each option's damage, and a price for what the goal does not count but the user would pay for at run time."""
        total = abs(self.predicted(choice)) + _LEAST_PRICE

        def price(unit: Unit, option: Option) -> float:
            if option.setting == FLOAT and not unit.skipped and self.goal.frees_widths:
                return _PRICE * total
            return _PRICE * total / len(choice) * option.extras

        return [
            [each.damage + price(unit, each) + total * time for each, time in zip(menu, times, strict=True)]
            for (unit, menu), times in zip(self.options.items(), speed.prices(), strict=True)
        ]

    def _uniform_families(self) -> Iterator[list[Choice]]:
        """With the recipe's skips and without: one width everywhere, or the recipe's, without GPTQ and with it."""
        for skips in (True, False):
            if self.goal.frees_widths:
                yield [self._uniform(skips, bits, "gptq" if bits < WIDTHS[-1] else None) for bits in WIDTHS]
            else:
                yield [self._uniform(skips, WIDTHS[-1], rounding) for rounding in (None, "gptq")]

    def _uniform(self, skips: bool, bits: int, rounding: str | None) -> Choice:
        def distance(unit: Unit, option: Option) -> tuple[float, ...]:
            weight, inputs = option.setting.weight, option.setting.inputs
            wrong_action = (option.setting == FLOAT) != (skips and unit.skipped)
            if weight is None:
                return (wrong_action,)
            width = weight.is_lattice, weight.bits > bits, abs(weight.bits - bits)
            other_rounding = rounding not in (None, weight.rounding)
            size = weight.stored_bytes(2**16, 1)
            return wrong_action, inputs != "planned", *width, other_rounding, option.extras, size, option.damage

        return tuple(menu.index(min(menu, key=partial(distance, unit))) for unit, menu in self.options.items())


def _total(table: Table, choice: Choice) -> float:
    return sum(row[index] for row, index in zip(table, choice, strict=True))


def _next_bound(aim: float, low: float, high: float) -> float:
    """`low` is known to meet the ceiling, and `high` to miss it."""
    if low < aim < high:
        return aim
    if high == inf:
        return 2 * low
    return sqrt(low * high) if low else high / 2


def _solved(values: Table, costs: Table, budget: float) -> Choice:
    choice = solve(values, costs, budget)
    assert choice is not None  # the goal was checked
    return tuple(choice)
