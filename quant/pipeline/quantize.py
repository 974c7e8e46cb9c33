"""`quantize`: plans or tunes, applies and checks."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from analyzer import Opaque, QuantplanError, analyze, capture
from analyzer.capture.inputs import Arguments, read_example
from analyzer.capture.isolation import unwrap
from analyzer.errors import listed

from ..evaluation import Distance
from ..evaluation.tasks import check_metric
from ..execution.batches import Batches
from ..execution.division import with_those_aside
from ..execution.ranks import rank
from ..execution.weight_store import reader_of, usable_device
from ..files import PathLike, cache_folder, check_output
from ..planning.planner import make_plan
from ..plans.plan import Plan, load_plan
from ..plans.recipe import Recipe, RecipeLike, load_recipe
from ..progress import Tell, silent
from ..sources.data.own_text import can_write_text, write_batches
from ..sources.data.reading import read_batches
from ..sources.models.loading import load_model, source_of
from ..sources.models.source import Source
from ..transforms import Instrument
from ..tuning.goals import optional_goal
from ..tuning.search import Tuning
from ..writers import FileFormat, file_format
from ..writers.writer import FloatModel, Writer
from .default_recipe import default_recipe
from .job import Job
from .outcome import Outcome

Data = PathLike | Iterable[Any] | None


def quantize(
    model: nn.Module | str | Source,
    data: Data,
    output: PathLike,
    recipe: RecipeLike | None = None,
    *,
    plan: Plan | PathLike | None = None,
    example: Any = None,
    format: str | None = None,
    base: PathLike | None = None,
    weight_bits: float | None = None,
    float_macs: float | None = None,
    max_kl: float | None = None,
    size: int | str | None = None,
    max_time: float | None = None,
    dynamic_axes: Mapping[str, Iterable[int]] | None = None,
    outputs: Sequence[str] | None = None,
    samples: int = 64,
    length: int | None = None,
    columns: Sequence[str] = (),
    metric: str | Distance = "auto",
    check: bool = True,
    device: str | torch.device | None = None,
    cache: PathLike | bool = True,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
    instruments: Sequence[Instrument] = (),
    tell: Tell = silent,
) -> Outcome:
    """Quantize a model, write it to `output`, and measure it. The model is left as it was.

    `model` is a module, or a name as the command line takes it. `data` is batches, or a path as `--data` takes it.
    With a `plan`, that plan is carried out. Otherwise one is made, or tuned if there is a goal, and kept beside the
    result. `tell` hears what was chosen, and why. `dynamic_axes` and `outputs` are those of `export_onnx`.
    """
    goal = optional_goal(weight_bits=weight_bits, float_macs=float_macs, max_kl=max_kl, size=size, max_time=max_time)
    if plan is not None and (recipe is not None or goal):
        raise QuantplanError("A plan has no need of a recipe or a goal. Give one or the other.")
    carried_out = load_plan(plan) if isinstance(plan, str | os.PathLike) else plan
    wanted = None if recipe is None else load_recipe(recipe)
    kind, place = file_format(format, output), None if device is None else usable_device(device)
    check_metric(metric)
    check_output(output, is_folder=kind.is_folder(output))

    batches = None if data is None or isinstance(data, str | os.PathLike) else list(Batches(data, to_inputs))
    source = _source(model, read_example(example, to_inputs) if example is not None else None, batches, kind)
    original = FloatModel(unwrap(source.model), reader_of(unwrap(source.model), source.read), source.repository)
    writer = kind.writer(Path(output), original, None if base is None else Path(base))
    writer.declare(dynamic_axes, outputs)
    if carried_out is None:
        wanted = _recipe(source, kind, wanted, bool(goal), opaque, tell)
    else:
        writer.check(carried_out)

    if isinstance(data, str | os.PathLike):
        read = partial(read_batches, os.fspath(data), samples=with_those_aside(samples), length=length, columns=columns)
        batches = list(Batches(read(source, tell=tell)))
        if os.path.isdir(data) and not writer.takes_all(batches):
            source = _at_size_of(batches[0], source, tell)
            batches = list(Batches(read(source)))
    if carried_out is None:
        assert wanted
        carried_out = make_plan(source.model, source.example, wanted, opaque=opaque)
        writer.check(carried_out)
    if batches is None:
        batches = _own_data(source, carried_out, bool(goal), with_those_aside(samples), length, place, tell)
    folder = cache_folder() if cache is True else Path(cache) if cache else None
    if goal and wanted:
        carried_out = Tuning(source, wanted, goal, opaque, writer=writer).run(batches, metric, folder, place, tell)
        writer.check(carried_out)

    job = Job(source, writer, kind.name, samples, place, metric, check, folder, opaque, instruments, tell)
    outcome = job.apply(carried_out, batches)
    if plan is None and rank() == 0:
        _keep_plan(carried_out, writer, tell)
    return outcome


def _source(
    model: nn.Module | str | Source, example: Arguments | None, batches: list[Arguments] | None, kind: FileFormat
) -> Source:
    if isinstance(model, str):
        model = load_model(model, lazy=kind.writer.streams)
    if isinstance(model, Source):
        return model if example is None else replace(model, example=example)
    if not isinstance(model, nn.Module):
        raise QuantplanError(f"The model must be a torch.nn.Module or a name, not {type(model).__name__}.")
    return source_of(model, example or (batches[0] if batches else None))


def _recipe(
    source: Source, kind: FileFormat, wanted: Recipe | None, tunes: bool, opaque: Sequence[Opaque], tell: Tell
) -> Recipe:
    if wanted is None:
        name, why = default_recipe(analyze(capture(source.model, source.example, "eager", opaque=opaque)), kind)
        tell(f"Using the recipe {name}, as {why}. Choose another with -r.")
        return load_recipe(name)
    target = load_recipe(kind.recipe).target
    if tunes and target not in (Recipe().target, wanted.target):  # or it would pick what the file cannot hold
        tell(f"Tuning for the target {target}, as the format is {kind.name}.")
        return wanted.model_copy(update={"target": target})
    return wanted


def _at_size_of(batch: Arguments, source: Source, tell: Tell) -> Source:
    shapes = batch.describe()
    tell(f"The file takes one size, so all images get the first one's ({shapes}). Choose another with --input.")
    return replace(source, example=batch, example_given=True)


def _own_data(
    source: Source, plan: Plan, tunes: bool, samples: int, length: int | None, device: torch.device | None, tell: Tell
) -> list[Arguments]:
    """Without data, a language model writes its own if any is needed."""
    needs = ["tuning"] if tunes else plan.in_need_of_data()
    if not needs:
        return []
    if not can_write_text(source):
        raise QuantplanError(f"The plan needs calibration data, for {listed(needs)}. Add --data.")
    return list(Batches(write_batches(source, samples, length=length, device=device, tell=tell)))


def _keep_plan(plan: Plan, writer: Writer, tell: Tell) -> None:
    path = writer.path / "plan.yaml" if writer.path.is_dir() else writer.path.with_suffix(".plan.yaml")
    plan.save(path)
    tell(f"The plan is in {path}.")
