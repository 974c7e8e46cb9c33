"""`evaluate`: the check of `quantize`, for a model or a result that comes from anywhere."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from analyzer import Opaque, QuantplanError
from analyzer.capture.inputs import read_example
from analyzer.errors import reporting_memory

from ..evaluation import Distance, Evaluation, MetricChoice
from ..evaluation.whole_models import compare_models, facts_for
from ..execution.batches import Batches
from ..execution.division import count
from ..files import PathLike
from ..outputs.scratch import scratch_folder
from ..planning.fingerprint import check_made_for
from ..plans.recipe import load_recipe
from ..progress import Tell, silent
from ..rounding.side_by_side import SideBySide
from ..runtime.preparation import check_plan
from ..writers.results import result_at
from ..writers.writer import Judged
from .accuracy import Answers
from .job import Data, Job, Model, Settings
from .outcome import FileEvaluation

USUAL_SAMPLES, LABELLED_SAMPLES = 32, 1000


@reporting_memory()
def evaluate(
    model: Model,
    quantized: Callable[..., object] | PathLike,
    batches: Data,
    metric: str | Distance = "auto",
    *,
    labels: bool | Iterable[int] = False,
    example: Any = None,
    samples: int | None = None,
    length: int | None = None,
    columns: Sequence[str] = (),
    normalize: str | None = None,
    converter: PathLike | None = None,
    base: PathLike | None = None,
    device: str | torch.device | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
    tell: Tell = silent,
) -> Evaluation:
    """How well `quantized` keeps to `model`, which runs in float32 whatever its own type. Both stay as they were.

    `quantized` is called as the model is, or is the path of a result. `model` and `batches` are as `quantize` has them.
    `metric` is auto, kl, error, cosine, boxes, or a function of the quantized and the float model's outputs.
    `labels` is true if the path of the data has them, or else the class of each sample.
    """
    if batches is None:
        raise QuantplanError("There is no data to evaluate on. Add --data.")
    answers = Answers(labels)
    metric = "kl" if answers.are_wanted and metric == "auto" else metric  # only a classifier has labels
    if not isinstance(batches, str | os.PathLike):
        calls = Batches(batches, to_inputs)
        if callable(quantized) and isinstance(model, nn.Module):
            return answers.scored(_of_models(model, quantized, calls, metric, opaque))
        batches, to_inputs = list(calls), None
    samples = samples or (LABELLED_SAMPLES if answers.are_wanted else USUAL_SAMPLES)
    settings = Settings(
        batches,
        samples,
        length,
        columns,
        to_inputs=to_inputs,
        metric=metric,
        device=device,
        opaque=opaque,
        tell=tell,
        normalize=normalize,
    )
    if not callable(quantized):
        return _of_a_result(model, Path(quantized), example, settings, answers, {"converter": converter, "base": base})
    with scratch_folder() as folder, Job(model, example, settings, folder, lazy=False) as job:
        return answers.scored(_of_models(job.original.module, quantized, answers.read(job), metric, opaque), job)


def _of_models(
    model: nn.Module,
    quantized: Callable[..., object],
    calls: Iterable[Any],
    metric: str | Distance,
    opaque: Sequence[Opaque],
) -> Evaluation:
    if (first := next(iter(calls), None)) is None:
        raise QuantplanError("There are no batches to evaluate on. Give at least one.")
    return compare_models(
        model, quantized, calls, MetricChoice.of(model, metric, facts_for(model, first, metric, opaque))
    )


def _of_a_result(
    model: Model, path: Path, example: Any, settings: Settings, answers: Answers, given: dict[str, object]
) -> Evaluation:
    kind, path = result_at(path)
    options = kind.own_options(**given)
    kind.writer.check_setup(**options)
    plan = kind.writer.plan_in(path)
    with scratch_folder() as folder, Job(model, example, settings, folder, kind.writer.streams) as job:
        if not (batches := answers.read(job)):
            raise QuantplanError("There are no batches to evaluate on. Give at least one.")
        job.suit_data(None)
        copy = job.copy_model(tunes=False)
        if plan:
            check_made_for(job.original.module, plan)
            copy.transform(plan.transforms)
            check_plan(plan, copy.facts)
        plan = plan or copy.plan(load_recipe()).in_float()
        streamed, metric = job.stream(copy, plan, batches)
        trial = SideBySide(streamed.blockwise, batches, metric)
        check = kind.writer.judge(path, Judged(job.original, copy, trial, settings.workshop(folder, ())), **options)
        found = answers.scored(check.evaluation, job)
        found = replace(found, warnings=[*check.warnings, *found.warnings, *streamed.blockwise.warnings])
        return FileEvaluation(
            **{each.name: getattr(found, each.name) for each in fields(found)},
            path=path,
            format=kind.name,
            size=kind.writer.written_size(path),
            float_size=check.float_size or plan.totals.bytes_before,
            checked_by=check.method,
            checked_on=f"{count(list(map(read_example, batches))):,} samples of the data",
            runtime_figures=check.figures,
            runtime_rows=check.rows,
        )
