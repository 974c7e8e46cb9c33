"""From a model, a little data and one goal to a measured plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, sample_count

from ..evaluation import MetricChoice
from ..evaluation.classes import Classes
from ..execution.digests import data_digest, digest
from ..execution.division import Samples, count
from ..plans.plan import Plan
from ..plans.recipe import Recipe
from ..progress import Tell
from ..rounding.rounded import Rounded
from ..rounding.streamed import StreamedModel
from ..rounding.working_copy import WorkingCopy
from ..targets import TARGETS
from ..writers.writer import Writer
from .allocator import Allocator
from .goals import Goal
from .menus import USUAL_BITS, Menu, damages_of, menu_for
from .reasons import explained
from .scores import FORMAT, Scores
from .sensitivity import Scorer
from .size_limit import check_weights_fit, within_size
from .time_limit import within_time
from .units import find_units, opened, plan_with
from .whole_runs import WholeRuns

CHEAP_MACS = 2e10  # over all the data: a whole run takes a few seconds on one core
LEAST_BATCHES = 6  # fewer are cut up, so that a third can be kept aside and the rest halved

_MANY_BATCHES, _COSTLY_MACS = 24, 5e11
_LEAST_PROBES = 4


class Tuned(NamedTuple):
    plan: Plan
    rounded: Rounded | None  # if the plan was carried out on the way
    compared: int  # how many plans it was chosen from by their damage on the data kept aside


class Tuning:
    """Refuses at once a goal that no plan can meet. All are of one kind. A size or a time is of `writer`'s file."""

    def __init__(
        self,
        model: WorkingCopy,
        recipe: Recipe,
        goals: Sequence[Goal],
        writer: Writer | None = None,
        quick: bool = False,
    ) -> None:
        kind = goals[0].kind
        if kind == "max_time" and not (writer and writer.can_time):
            raise QuantplanError("--max-time is measured on ONNX Runtime. Use a recipe like onnx-cnn, and write ONNX.")
        self._writer, self._samples_in_example = writer, sample_count(model.example)
        self._max_slowdown, self._quick = recipe.max_slowdown, quick
        self._goals = [replace(goal, file_size=writer.size) if writer and kind == "size" else goal for goal in goals]
        self.structural, self.widest = model.plan(recipe), model.plan(opened(recipe))  # the latter skips nothing
        self.widest.warnings = list(model.facts.warnings)  # the others are about settings that will change
        if not self.widest.layers:
            raise QuantplanError("The model has no weighted layer, so there is nothing to tune.")
        if writer:
            writer.check(self.structural)
            self.structural, self.widest = writer.fitted(self.structural), writer.fitted(self.widest)
        units = find_units(model.facts, self.structural, self.widest, recipe)
        self.menus = [menu_for(unit, goals[0].frees_widths) for unit in units]
        if kind == "max_time":  # the recipe has left in float what is faster so
            self.menus = [Menu(menu.unit, True, {}) if menu.unit.skipped else menu for menu in self.menus]
        least, cheapest = self._cheapest(self.menus)
        for goal in self._goals:
            if writer and kind == "size" and not writer.knows_size:
                check_weights_fit(goal, cheapest)
            else:
                goal.check(least, cheapest)
        if quick and kind != "max_kl":  # lattices take as long to score as all else, and gain little from 4 bits on
            usual = self._cheapest([menu.keeping(lambda weight: weight.bits >= USUAL_BITS) for menu in self.menus])
            if all(goal.allows(*usual) for goal in self._goals):
                self.menus = [menu.keeping(lambda weight: not weight.is_lattice) for menu in self.menus]

    def _cheapest(self, menus: list[Menu]) -> tuple[int, Plan]:
        """The least that the units can spend, and the plan that does."""
        cheapest, cost = {}, self._goals[0].cost
        for menu in menus:
            settings = [option.setting for option in menu.options(dict.fromkeys(menu.extras, 0.0))]
            cheapest[menu.unit] = min(settings, key=partial(cost, menu.unit))
        return sum(cost(*each) for each in cheapest.items()), plan_with(self.widest, cheapest)

    def run(
        self,
        model: StreamedModel,
        samples: Samples,
        metric: MetricChoice,
        cache: Path | None,
        tell: Tell,
        foretell: Callable[..., None],
        check_follows: bool = False,
    ) -> list[Tuned]:
        """One for each goal.

        `model` must be under the widest plan. `metric` learns how the outputs were read, and keeps to that.
        `foretell` is called before the work, with the batches to score on unless the scores were kept.
        """
        if not samples.aside:
            raise QuantplanError("Tuning needs at least two samples that differ, as it keeps some aside. Add data.")
        widest, menus = self.widest, self.menus
        cache = cache if isinstance(metric.wanted, str) else None  # nothing tells whether a function is still the same
        data = map(data_digest, (samples.fit, samples.aside))
        settings = metric.wanted, widest.target, widest.matmuls, widest.shared_inputs, widest.integer_ops
        scores = Scores(cache, digest([FORMAT, model.digest, *data, repr(settings)]))
        macs_per_sample = widest.totals.macs / self._samples_in_example
        if (scorer := Scorer(model, menus, metric, scores)).missing() or not scores.metric:
            foretell(*(batches := for_scoring(samples.fit, macs_per_sample, self._quick)))
            scorer.measure(*batches)
        else:
            foretell()
        metric.has_logits = scores.metric.startswith(Classes.metric)
        tell(f"The damage is {scores.metric}, as {scores.why}. Choose another with --metric.")

        damages = damages_of(menus, scores.layers)
        options = {menu.unit: menu.options(damage) for menu, damage in zip(menus, damages, strict=True)}
        are_cheap = not self._quick and macs_per_sample * count([*samples.fit, *samples.aside]) < CHEAP_MACS
        runs = WholeRuns(model, samples, metric, scores, are_cheap)

        def allocator_for(goal: Goal, check_follows: bool = False) -> Allocator:
            if goal.kind == "size":  # its estimate may have been corrected
                goal.check(*self._cheapest(menus))
            return Allocator(widest, options, goal, runs, self._max_slowdown, check_follows)

        def best_for(goal: Goal, check_follows: bool = False) -> Plan:
            allocator = allocator_for(goal, check_follows)
            return explained(allocator, *allocator.choose(), self.structural, menus, scores)

        def as_the_recipe() -> Plan:
            allocator = allocator_for(Goal("float_macs", 1))
            return explained(allocator, allocator.as_the_recipe(), None, self.structural, menus, scores)

        def tuned_for(goal: Goal) -> Tuned:
            runs.compared.clear()
            if (writer := self._writer) and goal.kind == "max_time":
                time_of = partial(runs.time, writer)
                plan = within_time(goal.value, widest, options, best_for, as_the_recipe, time_of, tell)
            elif writer and goal.kind == "size" and not writer.knows_size:
                solve = partial(best_for, check_follows=check_follows)
                plan = within_size(goal, self._cheapest(menus)[1], solve, partial(runs.size, writer), tell)
            else:
                plan = best_for(goal, check_follows)
            plan.warnings += TARGETS[plan.target].warnings(plan)
            return Tuned(plan, runs.rounded(plan), len(runs.compared))

        with runs.in_a_row():
            return list(map(tuned_for, self._goals))


def for_scoring(
    fit: list[Arguments], macs_per_sample: float, quick: bool = False
) -> tuple[list[Arguments], list[Arguments]]:
    """Batches to take gradients on, and others for GPTQ's statistics. Of costly data, a part is enough."""
    probed, others = fit[1::2] or fit, fit[::2]
    if len(fit) >= _MANY_BATCHES and macs_per_sample * count(fit) > _COSTLY_MACS:
        return probed[::4], others[:: 4 if quick else 2]
    # Each pass over a batch draws another probe, so scarce data is gone over several times.
    return probed * ceil(_LEAST_PROBES / len(probed)), others
