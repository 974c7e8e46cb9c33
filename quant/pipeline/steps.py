"""From an opened job to finished codes: plan, tune, round."""

from collections.abc import Sequence
from typing import NamedTuple

from analyzer import Facts
from analyzer.capture.inputs import Arguments
from analyzer.errors import listed

from ..execution.division import Samples
from ..planning.fingerprint import check_made_for
from ..plans.measured import Point
from ..plans.name_patterns import named
from ..plans.plan import Plan
from ..plans.recipe import Recipe, Rule, load_recipe
from ..progress import Tell
from ..rounding.rounded import QuantizedModel
from ..rounding.side_by_side import SideBySide
from ..rounding.streamed import StreamedModel
from ..rounding.working_copy import WorkingCopy
from ..runtime.preparation import check_plan
from ..transforms import Instrument
from ..tuning.goals import Goal
from ..tuning.search import LEAST_BATCHES, Tuned, Tuning
from ..writers import FileFormat
from ..writers.writer import Writer
from .default_recipe import default_recipe
from .job import Job

_MIN_SAMPLES_TO_SET_SOME_ASIDE = 12


class Request(NamedTuple):
    """What the user has asked for: a plan to carry out, or else a recipe, a goal, both or neither."""

    kind: FileFormat
    recipe: Recipe | None
    plan: Plan | None
    goal: Goal | None
    instruments: Sequence[Instrument]


class Product(NamedTuple):
    """What is ready to be written, and how it is to be checked."""

    plan: Plan
    model: QuantizedModel
    streamed: StreamedModel
    trial: SideBySide
    trial_data: str  # in words
    unmeasured: Point | None  # what tuning has left for the check to fill in
    warnings: list[str]


def plan_and_round(job: Job, writer: Writer, request: Request) -> Product:
    if request.plan:
        check_made_for(job.original.module, request.plan)
        writer.check(request.plan)
    job.read_data(writer)
    copy = job.copy_model(tunes=request.goal is not None)
    asked = request.plan or _recipe(request, copy.facts, job.tell)
    copy.transform(asked.transforms, request.instruments)
    writer.check_model(copy)

    if request.goal and isinstance(asked, Recipe):
        _heed_unfed(job, writer, needs_data=True)  # the model was captured on a batch, so their towers never ran
        tuning = Tuning(copy, asked, request.goal, writer)
        samples = job.divide_data(copy, ["tuning"], LEAST_BATCHES)
        fit, aside, trial_data = _final_division(job, samples, copy.example)
        streamed, metric = job.stream(copy, tuning.widest, samples.fit)
        tuned = tuning.run(streamed, samples, metric, job.cache, job.tell, check_follows=fit is samples.fit)
        writer.check(tuned.plan)
    else:
        tuned = Tuned(_plan_for_the_data(job, writer, copy, asked), None, 0)
        check_plan(tuned.plan, copy.facts)
        writer.check(tuned.plan)
        samples = job.divide_data(copy, tuned.plan.in_need_of_data())
        fit, aside, trial_data = _final_division(job, samples, copy.example)
        streamed, metric = job.stream(copy, tuned.plan, fit)

    is_unseen = fit is samples.fit
    rounded = tuned.rounded if tuned.rounded and is_unseen else streamed.round(tuned.plan, fit)
    if is_unseen and tuned.compared > 1:
        trial_data += f", though tuning chose among {tuned.compared} plans by it"
    model, trial = streamed.quantized(tuned.plan, rounded), SideBySide(streamed.blockwise, aside, metric)
    point = tuned.plan.measured.tuned if request.goal and tuned.plan.measured else None
    unmeasured = point if point and is_unseen and not point.ran else None
    return Product(tuned.plan, model, streamed, trial, trial_data, unmeasured, rounded.warnings)


def _plan_for_the_data(job: Job, writer: Writer, copy: WorkingCopy, asked: Plan | Recipe) -> Plan:
    """A tower that the data does not reach can be neither calibrated nor checked, so a recipe must ask for it."""
    plan = copy.plan(asked) if isinstance(asked, Recipe) else asked
    unfed = set(_heed_unfed(job, writer, bool(plan.in_need_of_data()))) & set(copy.facts.towers.values())
    if unfed and isinstance(asked, Recipe):
        skips = [Rule(tower=name, action="skip") for name in sorted(unfed)]
        plan = copy.plan(asked.model_copy(update={"rules": skips + asked.rules}))
    if quantized := [name for name, layer in plan.layers.items() if layer.quantized and layer.tower in unfed]:
        job.warnings.append(f"The data has no {listed(unfed)}, so these are quantized unseen: {named(quantized)}.")
    return plan


def _heed_unfed(job: Job, writer: Writer, needs_data: bool) -> list[str]:
    if unfed := job.unfed_inputs(needs_data):
        writer.check_unfed(unfed)
        job.tell(f"The data has no {listed(unfed)}, so only the language model is calibrated and checked.")
    return unfed


def _recipe(request: Request, facts: Facts, tell: Tell) -> Recipe:
    if request.recipe is None:
        name, why = default_recipe(facts, request.kind)
        tell(f"Using the recipe {name}, as {why}. Choose another with -r.")
        return load_recipe(name)
    target = load_recipe(request.kind.recipe).target
    if request.goal and target not in (Recipe().target, request.recipe.target):  # or the file could not hold the plan
        tell(f"Tuning for the target {target}, as the format is {request.kind.name}.")
        return request.recipe.model_copy(update={"target": target})
    return request.recipe


def _final_division(job: Job, samples: Samples, example: Arguments) -> tuple[list[Arguments], list[Arguments], str]:
    """What the result is calibrated on, what it is checked on, and the latter in words."""
    if not job.batches:
        return [], [example], "the example alone; add --data for figures that mean more"
    if not samples.aside or samples.distinct <= min(job.settings.samples, _MIN_SAMPLES_TO_SET_SOME_ASIDE):
        return job.batches, job.batches, "the calibration data, as there is too little to set some aside"
    return samples.fit, samples.aside, "data that calibration did not see"
