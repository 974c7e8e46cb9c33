"""Asks for damages: from the kept scores if they have it, or else by a run."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from statistics import median

from ..evaluation import Metric
from ..planning.plan import LayerPlan, Plan
from ..progress import track
from ..runtime.sharding import gathered, ranks, share
from .options import Menu
from .scores import Scores, digest
from .trials import Trials
from .units import FLOAT, Setting, Unit


@dataclass(frozen=True)
class Sensitivity:
    damage: list[dict[Setting, float]]  # by menu
    unreached: list[Unit]  # by the data. They are given the median of the others.


@dataclass(frozen=True)
class Measurer:
    base: Plan
    trials: Trials
    metric: Metric
    scores: Scores

    def plan(self, settings: Iterable[tuple[Unit, Setting]]) -> Plan:
        layers = {name: layer for unit, setting in settings for name, layer in unit.planned(setting).items()}
        return self.base.model_copy(update={"layers": {name: layers[name] for name in self.base.layers}})

    def whole(self, plan: Plan) -> float:
        question = f"whole {digest([_describe(plan.layers)])}"
        if question not in self.scores.known:
            self.scores.add(question, self.trials.whole(plan, self.metric))
        return self.scores.known[question] or 0.0

    def sensitivity(self, menus: list[Menu]) -> Sensitivity:
        """Round n tries the n-th setting of every unit, one unit at a time."""
        rounds = max(len(menu.trials) for menu in menus)
        for index in range(rounds):
            settings = {menu.unit: [*menu.trials, *[FLOAT] * rounds][index] for menu in menus}
            questions = {_question(unit, each): unit for unit, each in settings.items() if each != FLOAT}
            if missing := [(text, unit) for text, unit in questions.items() if text not in self.scores.known]:
                self.trials.follow(self.plan(settings.items()))
                self._measure(missing, f"Trying layers, round {index + 1} of {rounds}")

        found = [{each: self.scores.known[_question(menu.unit, each)] for each in menu.trials} for menu in menus]
        alike: dict[Setting, list[float]] = defaultdict(list)
        for scores in found:
            for setting, value in scores.items():
                alike[setting] += [] if value is None else [value]
        typical = {setting: median(values) if values else _guess(setting) for setting, values in alike.items()}
        return Sensitivity(
            [{each: typical[each] if value is None else value for each, value in scores.items()} for scores in found],
            [menu.unit for menu, scores in zip(menus, found, strict=True) if None in scores.values()],
        )

    def _measure(self, missing: list[tuple[str, Unit]], description: str) -> None:
        turns = [missing[start : start + ranks()] for start in range(0, len(missing), ranks())]
        for turn in track(turns, description, len(turns)):
            for answers in gathered(partial(self._answers, turn)):
                for question, damage in answers:
                    self.scores.add(question, damage)

    def _answers(self, turn: list[tuple[str, Unit]]) -> list[tuple[str, float | None]]:
        return [(question, self.trials.alone(unit.layers, self.metric)) for question, unit in share(turn)]


def _guess(setting: Setting) -> float:
    """The size of rounding noise, for a setting that no unit was measured at."""
    return 4.0 ** -(setting.weight.bits if setting.weight else 8)


def _question(unit: Unit, setting: Setting) -> str:
    return f"{next(iter(unit.layers))} {digest([_describe(unit.planned(setting))])}"


def _describe(layers: dict[str, LayerPlan]) -> str:
    return repr([(name, layer.weight, layer.input) for name, layer in layers.items()])
