"""From each unit's options to the plan that meets a goal, checked as a whole against the uniform plans."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf, sqrt

from analyzer import QuantplanError

from ..planning.plan import Plan
from .goals import Goal
from .options import Option
from .sensitivity import Measurer
from .solver import Table, solve
from .units import FLOAT, WIDTHS, Unit

Choice = tuple[int, ...]  # an option for each unit

_PRICE = 0.1  # an extra must save this share of a unit's average damage; going to float, this share of all damage
_LEAST_PRICE = 1e-20
_TRIES = 6  # whole runs, to meet a ceiling
_CLOSE_ENOUGH = 0.8  # of the ceiling
_WORTH_CHECKING = 4  # times the ceiling, by the sum over units
_CURVE_STEPS = 10


@dataclass(frozen=True)
class Outcome:
    choice: Choice
    damage: float  # of the whole plan, on the data kept aside


class Chooser:
    def __init__(self, options: dict[Unit, list[Option]], goal: Goal, measurer: Measurer) -> None:
        self.options, self.goal, self.measurer = options, goal, measurer
        self._costs = [[goal.cost(unit, each.setting) for each in menu] for unit, menu in options.items()]
        self._damages = [[each.damage for each in menu] for menu in options.values()]

    def chosen(self, choice: Choice) -> dict[Unit, Option]:
        return {unit: menu[index] for (unit, menu), index in zip(self.options.items(), choice, strict=True)}

    def plan(self, choice: Choice) -> Plan:
        return self.measurer.plan((unit, option.setting) for unit, option in self.chosen(choice).items())

    def predicted(self, choice: Choice) -> float:
        return sum(row[index] for row, index in zip(self._damages, choice, strict=True))

    def choose(self) -> tuple[Outcome, Outcome | None]:
        """The best plan, and the best uniform one within the same budget. The first is never the worse."""
        return self._under_ceiling() if self.goal.kind == "max_kl" else self._within_budget()

    def curve(self) -> list[Choice]:
        """The best plans from the least budget up: to 8 bits, or to half of the MACs in float."""
        least = sum(map(min, self._costs))
        most = Goal(self.goal.kind, WIDTHS[-1] if self.goal.frees_widths else 0.5).budget(self.measurer.base)
        budgets = (least + max(most - least, 0) * (step / _CURVE_STEPS) ** 1.5 for step in range(_CURVE_STEPS + 1))
        return list(dict.fromkeys(map(self._least_damage, budgets)))

    def _within_budget(self) -> tuple[Outcome, Outcome | None]:
        budget = self.goal.budget(self.measurer.base)
        solved = self._run(self._least_damage(budget))
        rivals = []
        for family in self._uniform_families():
            fitting = [choice for choice in family if self._cost(choice) <= budget]
            rivals += [self._run(choice) for choice in (fitting[-1:] if self.goal.frees_widths else fitting)]
        uniform = min(rivals, key=lambda outcome: outcome.damage, default=None)
        return uniform if uniform and uniform.damage < solved.damage else solved, uniform

    def _under_ceiling(self) -> tuple[Outcome, Outcome | None]:
        """Errors do not simply add, so the bound on their sum moves until a whole run meets the ceiling."""
        ceiling, least = self.goal.value, sum(map(min, self._damages))
        bound, low, high = ceiling, 0.0, inf
        tried = []
        for _ in range(_TRIES):
            tried.append(outcome := self._run(self._least_cost(max(bound, least))))
            if _CLOSE_ENOUGH * ceiling <= outcome.damage <= ceiling or not outcome.damage:
                break
            low, high = (bound, high) if outcome.damage <= ceiling else (low, bound)
            aim = self.predicted(outcome.choice) * (1 + _CLOSE_ENOUGH) / 2 * ceiling / outcome.damage
            bound = aim if low < aim < high else sqrt(low * high) if low and high < inf else 2 * low or high / 2
        if all(outcome.damage > ceiling for outcome in tried):
            tried.append(self._run(_solved(self._damages, self._costs, inf)))
        rivals = sorted((choice for family in self._uniform_families() for choice in family), key=self._cost)
        hopeful = (self._run(choice) for choice in rivals if self.predicted(choice) <= _WORTH_CHECKING * ceiling)
        uniform = next((outcome for outcome in hopeful if outcome.damage <= ceiling), None)
        if meeting := [outcome for outcome in (*tried, uniform) if outcome and outcome.damage <= ceiling]:
            return min(meeting, key=lambda outcome: (self._cost(outcome.choice), outcome.damage)), uniform
        nearest = min(outcome.damage for outcome in tried)
        raise QuantplanError(
            f"No plan keeps {self.measurer.metric.name} at {ceiling:g} or less: the nearest possible is "
            f"{nearest * 1.005:.3g}. What the recipe's rules and `matmuls` quantize stays quantized."
        )

    def _run(self, choice: Choice) -> Outcome:
        return Outcome(choice, self.measurer.whole(self.plan(choice)))

    def _cost(self, choice: Choice) -> int:
        return sum(row[index] for row, index in zip(self._costs, choice, strict=True))

    def _least_damage(self, budget: float) -> Choice:
        return _solved(self._priced(_solved(self._damages, self._costs, budget)), self._costs, budget)

    def _least_cost(self, bound: float) -> Choice:
        choice = _solved(self._costs, self._damages, bound)
        return tuple(
            min((index for index, cost in enumerate(costs) if cost <= costs[taken]), key=priced.__getitem__)
            for priced, costs, taken in zip(self._priced(choice), self._costs, choice, strict=True)
        )

    def _priced(self, choice: Choice) -> list[list[float]]:
        """Each option's damage, and a price for what the goal does not count but the user would pay for at run time."""
        total = abs(self.predicted(choice)) + _LEAST_PRICE

        def price(unit: Unit, option: Option) -> float:
            if option.setting == FLOAT and not unit.skipped and self.goal.frees_widths:
                return _PRICE * total
            return _PRICE * total / len(choice) * option.extras

        return [[each.damage + price(unit, each) for each in menu] for unit, menu in self.options.items()]

    def _uniform_families(self) -> Iterator[list[Choice]]:
        """With the recipe's skips and without: one width everywhere, or the recipe's, without GPTQ and with it."""
        for skips in (True, False):
            if self.goal.frees_widths:
                yield [self._uniform(skips, bits, "gptq" if bits < WIDTHS[-1] else None) for bits in WIDTHS]
            else:
                yield [self._uniform(skips, WIDTHS[-1], rounding) for rounding in (None, "gptq")]

    def _uniform(self, skips: bool, bits: int, rounding: str | None) -> Choice:
        def distance(unit: Unit, option: Option) -> tuple[bool | int, ...]:
            weight, inputs = option.setting.weight, option.setting.inputs
            wrong_action = (option.setting == FLOAT) != (skips and unit.skipped)
            if weight is None:
                return (wrong_action,)
            other_rounding = rounding not in (None, weight.rounding)
            return (
                wrong_action,
                inputs != "planned",
                weight.bits > bits,
                abs(weight.bits - bits),
                other_rounding,
                option.extras,
            )

        return tuple(menu.index(min(menu, key=partial(distance, unit))) for unit, menu in self.options.items())


def _solved(values: Table, costs: Table, budget: float) -> Choice:
    choice = solve(values, costs, budget)
    assert choice is not None  # the goal was checked
    return tuple(choice)
