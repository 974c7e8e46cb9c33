"""`tune`: the pipeline as far as the plan."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from analyzer import Opaque, QuantplanError
from analyzer.errors import reporting_memory

from ..evaluation import Distance
from ..execution.batches import calls_in
from ..files import PathLike
from ..outputs.scratch import scratch_folder
from ..plans.plan import Plan
from ..plans.recipe import Recipe, RecipeLike, load_recipe
from ..targets import TARGETS
from ..tuning.goals import Goal, read_goal
from ..tuning.search import LEAST_BATCHES, Tuning
from ..writers import FILE_FORMATS
from .forecast import Forecast
from .job import Job, Model, Settings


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
    converter: PathLike | None = None,
    metric: str | Distance = "auto",
    cache: PathLike | bool = True,
    device: str | torch.device | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
    quick: bool = False,
    own_text: float | None = None,
) -> Plan:
    """The best plan that measurement finds for one goal. The model is left as it was.

    `metric(output, float_output)` gives a damage, lower being better. `cache` is the folder that keeps the scores.
    In a process group the ranks share the work, so all must call this, with the same batches.
    """
    goal = read_goal(weight_bits=weight_bits, float_macs=float_macs, max_kl=max_kl, size=size, max_time=max_time)
    wanted, calls = load_recipe(recipe), list(calls_in(batches, to_inputs))
    if not calls:
        raise QuantplanError("There are no batches to tune on. Give at least two samples.")
    settings = Settings(calls, metric=metric, device=device, cache=cache, opaque=opaque, quick=quick, own_text=own_text)
    return tuned_plan(model, wanted, goal, settings, base=base, converter=converter)


@reporting_memory()
def tuned_plan(model: Model, recipe: Recipe, goal: Goal, settings: Settings, **of_the_file: PathLike | None) -> Plan:
    """A size or a time is that of the file which the recipe's target loads."""
    kind = FILE_FORMATS[TARGETS[recipe.target].file_format]
    options = kind.own_options(**of_the_file)
    needs_writer = goal.kind in ("size", "max_time") or any(options.values())
    if needs_writer:
        kind.writer.check_setup(**options)
    exports = goal.kind == "max_time" or (goal.kind == "size" and not kind.writer.knows_size)
    with ExitStack() as stack:
        workshop, writer = settings.workshop(stack.enter_context(scratch_folder()), []), None
        foresee = kind.writer.foresight(workshop, **options) if needs_writer else None
        job = stack.enter_context(Job(model, None, settings, workshop.folder, not exports, foresee))
        job.read_data()
        if needs_writer:
            path = Path(f"model{kind.suffix or ''}")
            writer = stack.enter_context(kind.writer.opened(path, job.original, workshop, **options))
        job.suit_data(writer if exports else None)
        copy = job.copy_model(tunes=True)
        copy.transform(recipe.transforms)
        if writer:
            writer.check_model(copy)
        tuning = Tuning(copy, recipe, [goal], writer, settings.quick)
        samples = job.divide_data(copy, ["tuning"], LEAST_BATCHES)
        streamed, metric = job.stream(copy, tuning.widest, samples.fit)
        forecast = Forecast(streamed, tuning.widest, copy.example, [goal], samples.fit, samples.aside)
        plan = tuning.run(streamed, samples, metric, job.cache, job.tell, partial(forecast.tell, job.tell))[0].plan
    if plan.measured and not plan.measured.tuned.ran:
        job.tell("The plan was solved from the kept scores, and not run as a whole. `quantplan apply` measures it.")
    return plan
