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
from ..outputs.destination import Destination
from ..outputs.guard import check_outputs, inputs_named_by
from ..outputs.scratch import scratch_folder
from ..plans.plan import Plan, load_plan
from ..plans.recipe import RecipeLike, load_recipe, recipe_files
from ..progress import Tell, silent
from ..targets import TARGETS
from ..transforms import Instrument
from ..tuning.goals import optional_goal
from ..writers import FILE_FORMATS, file_format
from .delivery import deliver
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
    normalize: str | None = None,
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
    given = load_plan(plan) if isinstance(plan, str | os.PathLike) else plan
    wanted = None if recipe is None else load_recipe(recipe)
    target = next((each.target for each in (given, wanted) if each), "any")
    kind = file_format(format, output, target)
    if format is None and kind.is_folder(output) and (suffix := FILE_FORMATS[TARGETS[target].file_format].suffix):
        tell(f"Only quant.load reads this folder. For a file that {target} runs, end -o with {suffix}.")
    options = kind.own_options(base=base, dynamic_axes=dynamic_axes, outputs=outputs)
    settings = Settings(data, samples, length, columns, to_inputs, metric, device, cache, opaque, tell, normalize)
    check_outputs([Path(output)], _input_paths(model=model, data=data, base=base, plan=plan, recipe=recipe))
    destination = kind.destination(output)
    kind.writer.check_setup(**options)

    with _workspace(destination) as workspace, Job(model, example, settings, workspace, kind.writer.streams) as job:
        writer = kind.writer(Path(output), job.original, **options)
        if side_files := writer.side_files:
            side_files.leave_out(settings.data_path, output)
            destination.claim_copies(side_files.paths)
            for note in side_files.notes():
                tell(note)
        product = plan_and_round(job, writer, Request(kind, wanted, given, goal, instruments))
        outcome = Outcome(Path(output), kind.name, product.plan, warnings=job.warnings)
        if rank() == 0:
            deliver(product, writer, destination, outcome, check=check, is_new_plan=plan is None, tell=tell)
        return outcome


def _input_paths(**arguments: object) -> dict[Path, str]:
    named = {key: os.fspath(value) for key, value in arguments.items() if isinstance(value, str | os.PathLike)}
    paths = {key: recipe_files(name) if key == "recipe" else inputs_named_by(key, name) for key, name in named.items()}
    return {path: key for key, found in paths.items() for path in found}


@contextmanager
def _workspace(destination: Destination) -> Iterator[Path]:
    """The first rank's is the destination's. If it is refused that, all ranks stop."""
    with ExitStack() as stack:

        def opened() -> Path:
            if rank():
                return stack.enter_context(scratch_folder())
            stack.enter_context(destination.opened())
            return destination.workspace

        yield gathered(opened)[rank()]
