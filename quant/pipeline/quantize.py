"""`quantize`: refuses what it can at once, and then takes a job from the model to the checked file."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from analyzer import Opaque, QuantplanError
from analyzer.errors import reporting_memory

from ..evaluation import Distance
from ..execution.ranks import gathered, rank
from ..files import PathLike
from ..outputs.declarations import CARD, CHECKPOINT, PLAN, chart_name
from ..outputs.destination import Destination, Family
from ..outputs.guard import check_outputs, inputs_named_by
from ..outputs.scratch import scratch_folder
from ..outputs.sets import folders_for, outputs_for
from ..planning.fingerprint import check_made_for
from ..plans.plan import Plan, load_plan
from ..plans.recipe import RecipeLike, load_recipe, recipe_files
from ..progress import Tell, silent
from ..targets import TARGETS
from ..transforms import Instrument
from ..tuning.goals import goals_for
from ..writers import FILE_FORMATS, FileFormat, file_format
from ..writers.writer import Writer
from .card import check_card
from .delivery import Delivery
from .job import Data, Job, Model, Settings
from .outcome import Outcome
from .steps import Request, plan_and_round


@reporting_memory()
def quantize(
    model: Model,
    data: Data,
    output: PathLike,
    recipe: RecipeLike | None = None,
    *,
    plan: Plan | PathLike | None = None,
    example: Any = None,
    format: str | None = None,
    base: PathLike | None = None,
    converter: PathLike | None = None,
    card: PathLike | None = None,
    weight_bits: float | None = None,
    float_macs: float | None = None,
    max_kl: float | None = None,
    size: int | str | Sequence[int | str] | None = None,
    max_time: float | None = None,
    dynamic_axes: Mapping[str, Iterable[int]] | None = None,
    outputs: Sequence[str] | None = None,
    samples: int | None = None,
    own_text: float | None = None,
    quick: bool = False,
    length: int | None = None,
    columns: Sequence[str] = (),
    normalize: str | None = None,
    metric: str | Distance = "auto",
    check: bool = True,
    device: str | torch.device | None = None,
    cache: PathLike | bool = True,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
    instruments: Sequence[Instrument] = (),
    tell: Tell = silent,
) -> Outcome | list[Outcome]:
    """Quantize a model, write it to `output`, and measure it. The model is left as it was.

    `model` is a module, or a name as the command line takes it. `data` is batches, or a path as `--data` takes it.
    With a `plan`, that plan is carried out, or the folder of a saved model is exported as it is. Otherwise a plan is
    made, or tuned if there is a goal, and kept beside the result.
    `tell` hears what was chosen, and why. `dynamic_axes` and `outputs` are those of `export_onnx`.
    A list of sizes gives a list of outcomes, with `{size}` in `output` standing for each.
    """
    are_several = isinstance(size, list | tuple)
    sizes: list[Any] = list(size) if isinstance(size, list | tuple) else [] if size is None else [size]
    goals = goals_for(sizes, weight_bits=weight_bits, float_macs=float_macs, max_kl=max_kl, max_time=max_time)
    if plan is not None and (recipe is not None or goals):
        raise QuantplanError("A plan has no need of a recipe or a goal. Give one or the other.")
    given, saved = _read_plan(plan, tell)
    wanted = None if recipe is None else load_recipe(recipe)
    target, paths = next((each.target for each in (given, wanted) if each), "any"), outputs_for(output, sizes)
    kind = file_format(format, paths[0], target)
    if format is None and kind.is_folder(paths[0]) and (suffix := FILE_FORMATS[TARGETS[target].file_format].suffix):
        tell(f"Only quant.load reads this folder. For a file that {target} runs, end -o with {suffix}.")
    if saved and not kind.writer.takes_floats:
        raise QuantplanError(f"{kind.name.upper()} cannot take the weights in {saved}. Give its {PLAN}, or another -o.")
    options = kind.own_options(base=base, converter=converter, dynamic_axes=dynamic_axes, outputs=outputs)
    samples = Settings.samples_for(samples, quick)
    settings = Settings(
        data,
        samples,
        length,
        columns,
        to_inputs=to_inputs,
        metric=metric,
        device=device,
        opaque=opaque,
        tell=tell,
        normalize=normalize,
        cache=cache,
        quick=quick,
        own_text=own_text,
    )
    inputs = _input_paths(model=model, data=data, base=base, plan=plan, recipe=recipe)

    with ExitStack() as stack:
        stack.enter_context(folders_for(output, paths, card))
        _check_paths(kind, paths, card, inputs)
        destinations = [kind.destination(path, Family(Path(output), paths)) for path in paths]
        kind.writer.check_setup(**options)
        workshop = settings.workshop(stack.enter_context(_workspace(destinations)), goals)
        foresee = kind.writer.foresight(workshop, **options)
        job = stack.enter_context(
            Job(model, example, settings, workshop.folder, kind.writer.streams and not saved, foresee)
        )
        if given:
            check_made_for(job.original.module, given)
        job.read_data()  # a mistake in it shows before the writer's preparations, which may be long
        writer = stack.enter_context(kind.writer.opened(Path(output), job.original, workshop, **options))
        _claim(destinations, writer, settings)

        products = plan_and_round(job, writer, Request(kind, wanted, given, goals, instruments, saved))
        outcomes = [
            Outcome(Path(path), kind.name, each.plan, warnings=[*job.warnings])
            for path, each in zip(paths, products, strict=True)
        ]
        if rank() == 0:
            delivery = Delivery(writer, check, is_new_plan=plan is None, tell=tell)
            for each in zip(products, destinations, outcomes, strict=True):
                delivery.deliver(*each)
            if card:
                delivery.write_card(Path(card))
    return outcomes if are_several else outcomes[0]


def _read_plan(plan: Plan | PathLike | None, tell: Tell) -> tuple[Plan | None, Path | None]:
    """With the folder of a saved model, if that is what was given."""
    if not isinstance(plan, str | os.PathLike):
        return plan, None
    path = Path(plan)
    if path.is_dir():
        return FILE_FORMATS["quantplan"].writer.plan_in(path), path
    if path.name == PLAN and path.with_name(CHECKPOINT).exists():
        tell(f"The model is rounded anew. For the weights that are saved beside the plan, give --plan {path.parent}.")
    return load_plan(path), None


def _check_paths(kind: FileFormat, paths: list[str], card: PathLike | None, inputs: dict[Path, str]) -> None:
    check_outputs([Path(each) for each in (*paths, card) if each is not None], inputs)
    for path in paths:
        kind.writer.check_output(Path(path))
    if card:
        check_card(Path(card))


def _claim(destinations: list[Destination], writer: Writer, settings: Settings) -> None:
    """Refuses, before the long work, a file that is in the way of one which comes with the result."""
    for destination in destinations:
        if writer.side_files:
            writer.side_files.leave_out(settings.data_path, destination.path)
    for destination in destinations:
        chart = [chart_name(CARD)] if destination.takes_card else []
        destination.claim([*writer.at(destination.path).companions, *chart])
        destination.claim_copies(writer.copies)
    if writer.side_files:
        for note in writer.side_files.notes():
            settings.tell(note)


def _input_paths(**arguments: object) -> dict[Path, str]:
    named = {key: os.fspath(value) for key, value in arguments.items() if isinstance(value, str | os.PathLike)}
    paths = {key: recipe_files(name) if key == "recipe" else inputs_named_by(key, name) for key, name in named.items()}
    return {path: key for key, found in paths.items() for path in found}


@contextmanager
def _workspace(destinations: list[Destination]) -> Iterator[Path]:
    """The first rank opens the destinations, and works in the first. If it is refused one, all ranks stop."""
    with ExitStack() as stack:

        def opened() -> Path:
            if rank():
                return stack.enter_context(scratch_folder())
            for destination in destinations:
                stack.enter_context(destination.opened())
            return destinations[0].workspace

        yield gathered(opened)[rank()]
