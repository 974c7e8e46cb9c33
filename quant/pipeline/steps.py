"""From an opened job to finished codes: plan, tune, round."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from analyzer import Facts, QuantplanError
from analyzer.capture.inputs import Arguments
from analyzer.errors import listed

from ..execution.division import Samples, count
from ..plans.measured import Point
from ..plans.name_patterns import named
from ..plans.plan import Plan
from ..plans.recipe import Recipe, Rule, load_recipe
from ..progress import Tell
from ..rounding.rounded import QuantizedModel, Rounded
from ..rounding.side_by_side import SideBySide
from ..rounding.streamed import StreamedModel
from ..rounding.working_copy import WorkingCopy
from ..runtime.activation_state import activation_tensors
from ..runtime.preparation import check_plan
from ..sources.data.hub_data import is_hub_name
from ..targets import TARGETS
from ..transforms import Instrument
from ..tuning.goals import Goal
from ..tuning.search import LEAST_BATCHES, Tuned, Tuning
from ..writers import FileFormat
from ..writers.checkpoint import load
from ..writers.writer import Writer
from .default_recipe import default_recipe
from .forecast import Forecast
from .job import MIN_SAMPLES_TO_SET_SOME_ASIDE, Job
from .outcome import NO_DATA

_EXAMPLE_ALONE = "the example alone; add --data for figures that mean more"


class Request(NamedTuple):
    """What the user has asked for: a plan to carry out, or else a recipe, goals, both or neither."""

    kind: FileFormat
    recipe: Recipe | None
    plan: Plan | None
    goals: Sequence[Goal]
    instruments: Sequence[Instrument]
    saved: Path | None = None  # a folder that has the plan carried out already, and perhaps trained


class Product(NamedTuple):
    """What is ready to be written, and how it is to be checked."""

    plan: Plan
    rounded: Rounded
    streamed: StreamedModel
    trial: SideBySide
    calibration: str  # the data that it was rounded on, in words that may be published
    trial_data: str  # in words
    unmeasured: Point | None  # what tuning has left for the check to fill in
    saved: QuantizedModel | None = None  # what is written instead, as its norms and biases may have been trained


def plan_and_round(job: Job, writer: Writer, request: Request) -> list[Product]:
    """One for each goal, or else the only one."""
    if request.plan:
        writer.check(request.plan)
    job.suit_data(writer)
    copy = job.copy_model(tunes=bool(request.goals))
    asked = request.plan or _recipe(request, copy.facts, job.tell)
    copy.transform(asked.transforms, request.instruments)
    writer.check_model(copy)

    if request.plan and request.saved:
        return [_from_saved(job, writer, copy, request.plan, request.saved)]
    if request.goals and isinstance(asked, Recipe):
        _heed_unfed(job, writer, needs_data=True)  # the model was captured on a batch, so their towers never ran
        tuning = Tuning(copy, asked, request.goals, writer, job.settings.quick)
        samples = job.divide_data(copy, ["tuning"], LEAST_BATCHES)
        fit, aside, trial_data = _final_division(job, samples, copy.example)
        streamed, metric = job.stream(copy, tuning.widest, samples.fit)
        foretell = partial(Forecast(streamed, tuning.widest, copy.example, request.goals, fit, aside).tell, job.tell)
        check_follows = fit is samples.fit
        results = tuning.run(streamed, samples, metric, job.cache, job.tell, foretell, check_follows)
        for tuned in results:
            writer.check(tuned.plan)
    else:
        plan = _fitted(job, writer, _plan_for_the_data(job, writer, copy, asked), copy.facts, request.plan is not None)
        samples = job.divide_data(copy, plan.in_need_of_data())
        fit, aside, trial_data = _final_division(job, samples, copy.example)
        streamed, metric = job.stream(copy, plan, fit)
        Forecast(streamed, plan, copy.example, (), fit if plan.in_need_of_data() else [], aside).tell(job.tell)
        results = [Tuned(plan, None, 0)]

    is_unseen = fit is samples.fit
    kept = [tuned.rounded if is_unseen else None for tuned in results]
    fresh = iter(streamed.round([tuned.plan for tuned, each in zip(results, kept, strict=True) if not each], fit))
    trial, products = SideBySide(streamed.blockwise, aside, metric), []
    for (plan, _, compared), rounded in zip(results, kept, strict=True):
        chosen = f", though tuning chose among {compared} plans by it" if is_unseen and compared > 1 else ""
        point = plan.measured.tuned if request.goals and plan.measured else None
        unmeasured = point if point and is_unseen and not point.ran else None
        calibration = _described(job, fit if request.goals or plan.in_need_of_data() else [], samples.own_text)
        products.append(
            Product(plan, rounded or next(fresh), streamed, trial, calibration, trial_data + chosen, unmeasured)
        )
    return products


def _from_saved(job: Job, writer: Writer, copy: WorkingCopy, plan: Plan, folder: Path) -> Product:
    """Nothing is calibrated, so all the data is for the check."""
    check_plan(plan, copy.facts)
    if writer.fitted(plan).layers != plan.layers:
        raise QuantplanError(f"This format cannot hold all the layers of {folder} as they are. Choose another.")
    saved = QuantizedModel.of(load(folder, job.original.module, copy.example, opaque=copy.opaque))
    saved.quantization.keep_samples(job.batches or ())
    batches, calibration = job.batches or [copy.example], "the publisher's own data, which is not included"
    streamed, metric = job.stream(copy, plan, batches)
    rounded = Rounded(saved.weights, dict(activation_tensors(saved.quantization)), [])
    trial, trial_data = SideBySide(streamed.blockwise, batches, metric), "the data" if job.batches else _EXAMPLE_ALONE
    return Product(plan, rounded, streamed, trial, calibration, trial_data, None, saved)


def _fitted(job: Job, writer: Writer, plan: Plan, facts: Facts, is_given: bool) -> Plan:
    check_plan(plan, facts)
    writer.check(plan)
    fitted = writer.fitted(plan)
    changed = [name for name, layer in plan.layers.items() if layer.stored_form != fitted.layers[name].stored_form]
    if changed and is_given:
        why = fitted.layers[changed[0]].why
        job.warnings.append(f"The file cannot hold these layers as planned: {named(changed)}. Of the first: {why}.")
    return fitted


def _described(job: Job, batches: list[Arguments], own_text: int) -> str:
    """It names neither a file nor anything that the data holds."""
    if not batches:
        return NO_DATA
    tokens = sum(_tokens_in(dict(batch.named_tensors(job.source.model))) for batch in batches)
    amount = f"{count(batches):,} samples" + (f" ({tokens:,} tokens)" if tokens else "")
    if job.settings.data is None:
        return f"{amount} of text that the model wrote itself"
    if own_text:
        amount += f": {own_text:,} of text that the model wrote itself, and the rest"
    if (path := job.settings.data_path) and is_hub_name(path):
        return f"{amount} of the data set {path}"
    return f"{amount} of the publisher's own data, which is not included"


def _tokens_in(inputs: Mapping[str, Tensor]) -> int:
    """Without padding."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None:
        return 0
    return int(mask.count_nonzero()) if mask is not None and mask.shape == ids.shape else ids.numel()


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
    is_foreign = TARGETS[request.recipe.target].file_format != request.kind.name
    if request.goals and target != Recipe().target and is_foreign:  # or the file could not hold the plan
        tell(f"Tuning for the target {target}, as the format is {request.kind.name}.")
        return request.recipe.model_copy(update={"target": target})
    return request.recipe


def _final_division(job: Job, samples: Samples, example: Arguments) -> tuple[list[Arguments], list[Arguments], str]:
    """What the result is calibrated on, what it is checked on, and the latter in words."""
    if not job.batches:
        return [], [example], _EXAMPLE_ALONE
    is_scarce = samples.distinct <= min(job.settings.samples, MIN_SAMPLES_TO_SET_SOME_ASIDE) and not samples.own_text
    if is_scarce or not samples.aside:
        fit = samples.fit if samples.own_text else job.batches
        return fit, job.batches, "the calibration data, as there is too little to set some aside"
    return samples.fit, samples.aside, "data that calibration did not see"
