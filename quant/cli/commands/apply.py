from pathlib import Path
from typing import Annotated

from typer import Option

from ...plans.plan import load_plan
from ..options import DataOptions, ModelOptions, takes_model
from ..results import Result
from ..run_options import OutputOptions, RunOptions, run_quantize


@takes_model
def command(
    model: ModelOptions,
    plan_path: Annotated[
        Path, Option("--plan", help="The plan to carry out, or the folder of a trained model to export.")
    ],
    out: OutputOptions,
    data: DataOptions,
    run: RunOptions,
    show_transforms: Annotated[bool, Option("--show-transforms", help="Show what each transform changed.")] = False,
) -> Result | None:
    """Quantize a model as its plan says, write it, and measure it. The exit status is 1 on a collapse."""
    if not plan_path.is_dir():
        load_plan(plan_path)  # a mistake in it shows before torch is loaded

    from ...transforms import ConstantDiffer, GraphDiffer, Summary, Timing, Verifier

    watchers = (Summary, Timing, Verifier, GraphDiffer, ConstantDiffer) if show_transforms else ()
    return run_quantize(model, data, out, run, plan=plan_path, instruments=[each() for each in watchers])
