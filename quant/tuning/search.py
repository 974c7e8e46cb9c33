"""From a model, a little data and one goal to a measured plan."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from analyzer import Opaque, QuantplanError, capture
from analyzer.capture.inputs import Arguments, read_example, sample_count
from analyzer.capture.isolation import unwrap

from ..evaluation import Distance
from ..evaluation.tasks import check_metric
from ..execution.batches import Batches
from ..execution.digests import data_digest, digest
from ..execution.division import count, divide
from ..execution.weight_store import reader_of, usable_device
from ..files import PathLike, cache_folder
from ..planning.decisions import decide
from ..planning.planner import examined, make_plan
from ..plans.plan import Plan
from ..plans.recipe import Recipe, RecipeLike, load_recipe
from ..progress import Tell, silent
from ..rounding.streamed import StreamedModel
from ..sources.models.loading import source_of
from ..sources.models.saved_layout import saved_weights
from ..sources.models.source import Source
from ..targets import TARGETS
from ..writers import FILE_FORMATS
from ..writers.writer import FloatModel, Writer
from .allocator import Allocator
from .goals import Goal, read_goal
from .menus import Menu, damages_of, menu_for
from .reasons import explained
from .scores import FORMAT, Scores
from .sensitivity import Scorer
from .time_limit import within_time
from .units import find_units, opened, plan_with
from .whole_runs import WholeRuns

CHEAP_MACS = 2e10  # over all the data: a whole run takes a few seconds on one core

_LEAST_BATCHES = 6  # fewer are cut up, so that a third can be kept aside
_MANY_BATCHES, _COSTLY_MACS = 32, 5e11
_LEAST_PROBES = 4


def tune(
    model: nn.Module,
    batches: Iterable[Any],
    recipe: RecipeLike = "int8",
    *,
    weight_bits: float | None = None,
    float_macs: float | None = None,
    max_kl: float | None = None,
    size: int | str | None = None,
    max_time: float | None = None,
    base: PathLike | None = None,
    metric: str | Distance = "auto",
    cache: PathLike | bool = True,
    device: str | torch.device | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> Plan:
    """The best plan that measurement finds for one goal. The model is left as it was.

    `metric(output, float_output)` gives a damage, lower being better. `cache` is the folder that keeps the scores.
    In a process group the ranks share the work, so all must call this, with the same batches.
    """
    goal = read_goal(weight_bits=weight_bits, float_macs=float_macs, max_kl=max_kl, size=size, max_time=max_time)
    wanted, calls = load_recipe(recipe), list(Batches(batches, to_inputs))
    if not calls:
        raise QuantplanError("There are no batches to tune on. Give at least two samples.")
    tuning = Tuning(source_of(model, calls[0]), wanted, goal, opaque, base=None if base is None else Path(base))
    return tuning.run(calls, metric, cache_folder() if cache is True else Path(cache) if cache else None, device)


class Tuning:
    """A size is that of `writer`'s file, or else of the file that the recipe's target loads."""

    def __init__(
        self,
        source: Source,
        recipe: Recipe,
        goal: Goal,
        opaque: Sequence[Opaque] = (),
        *,
        writer: Writer | None = None,
        base: Path | None = None,
    ) -> None:
        self._source, self._model, self._recipe, self._opaque = source, unwrap(source.model), recipe, opaque
        if writer is None and (goal.kind in ("size", "max_time") or base):
            kind = FILE_FORMATS[TARGETS[recipe.target].file_format]
            original = FloatModel(self._model, reader_of(self._model, source.read))
            writer = kind.writer(Path(f"model{kind.suffix or ''}"), original, base)
        if goal.kind == "max_time" and not (writer and writer.can_time):
            raise QuantplanError("--max-time is measured on ONNX Runtime. Use a recipe like onnx-cnn, and write ONNX.")
        self._writer = writer
        self._goal = replace(goal, file_size=writer.size) if writer and goal.kind == "size" else goal

    def run(
        self,
        batches: Iterable[Any],
        metric: str | Distance,
        cache: Path | None,
        device: str | torch.device | None,
        tell: Tell = silent,
    ) -> Plan:
        check_metric(metric)
        place, calls = None if device is None else usable_device(device), list(Batches(batches))
        structural, widest, menus = self.menus(calls[0])
        samples = divide(self._in_pieces(calls))
        if not samples.aside:
            raise QuantplanError("Tuning needs at least two samples, as it keeps some aside. Give more data.")
        read, opaque = self._source.read, self._opaque
        example = read_example(self._source.example)  # as in `apply`, which can then use what is rounded here
        model = StreamedModel(self._model, widest, example, samples.fit, read=read, device=place, opaque=opaque)

        cache = cache if isinstance(metric, str) else None  # nothing tells whether a function is still the same
        data = data_digest([*samples.fit, *samples.aside])
        scores = Scores(cache, digest([FORMAT, model.digest, data, str(metric), repr((widest.target, widest.matmuls))]))
        macs_per_sample = widest.totals.macs / sample_count(calls[0])
        runs = WholeRuns(model, samples, metric, scores, cache, macs_per_sample * count(calls) < CHEAP_MACS)
        if (scorer := Scorer(model, menus, metric, scores)).missing() or not scores.metric:
            scorer.measure(*for_scoring(samples.fit, macs_per_sample))
        tell(f"The damage is {scores.metric}, as {scores.why}. Choose another with --metric.")

        damages = damages_of(menus, scores.layers)
        options = {menu.unit: menu.options(damage) for menu, damage in zip(menus, damages, strict=True)}

        def best_for(goal: Goal) -> Plan:
            allocator = Allocator(widest, options, goal, runs)
            return explained(allocator, *allocator.choose(), structural, menus, scores)

        if self._writer and self._goal.kind == "max_time":
            time_of = partial(runs.time, self._writer, self._writer.example_for(example, calls))
            plan = within_time(self._goal.value, widest, options, best_for, time_of, tell)
        else:
            plan = best_for(self._goal)
        runs.keep_only(plan)
        plan.warnings += TARGETS[plan.target].warnings(plan)
        if plan.measured and not plan.measured.tuned.ran:
            tell("The plan was solved from the kept scores, and not run as a whole. `quantplan apply` measures it.")
        return plan

    def menus(self, example: Arguments) -> tuple[Plan, Plan, list[Menu]]:
        """The recipe's plan, the plan that skips nothing, and what each unit may have. Refuses an impossible goal."""
        model, recipe, goal = self._model, self._recipe, self._goal
        with examined(model, example, recipe.transforms, "eager", opaque=self._opaque) as (facts, _):
            structural = decide(facts, recipe, saved=saved_weights(model))
        widest = make_plan(model, example, opened(recipe), opaque=self._opaque)
        widest.warnings = list(facts.warnings)  # the others are about settings that will change
        if not widest.layers:
            raise QuantplanError("The model has no weighted layer, so there is nothing to tune.")
        menus = [menu_for(unit, goal.frees_widths) for unit in find_units(facts, structural, widest, recipe)]
        if goal.kind == "max_time":  # the recipe has left in float what is faster so
            menus = [Menu(menu.unit, True, {}) if menu.unit.skipped else menu for menu in menus]
        cheapest = {}
        for menu in menus:
            settings = [option.setting for option in menu.options(dict.fromkeys(menu.extras, 0.0))]
            cheapest[menu.unit] = min(settings, key=partial(goal.cost, menu.unit))
        goal.check(sum(goal.cost(*each) for each in cheapest.items()), plan_with(widest, cheapest))
        return structural, widest, menus

    def _in_pieces(self, batches: list[Arguments]) -> list[Arguments]:
        """A few large batches are cut up, unless the model is written for their size."""
        size = max(count(batches) // _LEAST_BATCHES, 1)
        if len(batches) >= _LEAST_BATCHES or max(map(sample_count, batches)) <= size:
            return batches
        pieces = list(_cut(batches, size))
        try:
            capture(self._model, pieces[0], "eager", opaque=self._opaque)
        except QuantplanError:
            return batches
        return pieces


def for_scoring(fit: list[Arguments], macs_per_sample: float) -> tuple[list[Arguments], list[Arguments]]:
    """Batches to take gradients on, and others for GPTQ's statistics. Of costly data, half is enough for both."""
    is_costly = len(fit) >= _MANY_BATCHES and macs_per_sample * count(fit) > _COSTLY_MACS
    stride = 4 if is_costly else 2
    probed, others = fit[1::stride] or fit, fit[::stride]
    # Each pass over a batch draws another probe, so scarce data is gone over several times.
    return probed * -(-_LEAST_PROBES // len(probed)), others


def _cut(batches: Iterable[Arguments], size: int) -> Iterator[Arguments]:
    for batch in batches:
        if sample_count(batch) <= size:
            yield batch
        else:
            for start in range(0, sample_count(batch), size):
                yield batch.map(itemgetter(slice(start, start + size)))
