"""What `quantize`, `apply` and `tune` share: their options, and the way to the result."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from analyzer import QuantplanError

from ..plans.plan import Plan
from ..plans.recipe import Recipe
from ..writers import FILE_FORMATS
from .console import note, say, warn
from .options import DataOptions, ModelOptions
from .plans import show_summary
from .results import Result

if TYPE_CHECKING:
    from ..transforms import Instrument

BaseOption = Annotated[Path | None, Option(metavar="F16.gguf", help="For GGUF: the model from llama.cpp's converter.")]
CacheOption = Annotated[Path | None, Option(metavar="FOLDER", help="Keep scores here, not in ~/.cache/quantplan.")]


@dataclass(frozen=True)
class GoalOptions:
    weight_bits: Annotated[float | None, Option(help="Goal: at most these bits per weight, on average.")] = None
    size: Annotated[str | None, Option(metavar="4.2GB", help="Goal: a file of at most this size.")] = None
    float_macs: Annotated[float | None, Option(help="Goal: at most this share of MACs in float, from 0 to 1.")] = None
    max_time: Annotated[float | None, Option(help="Goal: at most this share of float's time, as ONNX.")] = None
    max_kl: Annotated[float | None, Option(help="Goal: the smallest model with at most this damage.")] = None


@dataclass(frozen=True)
class RunOptions:
    samples: Annotated[int, Option(min=1, help="How many to calibrate on. Half as many more check the result.")] = 64
    metric: Annotated[str, Option(metavar="auto|kl|error|cosine|boxes", help="What judges the damage.")] = "auto"
    device: Annotated[str | None, Option(help="Where each block runs, such as cuda or mps.")] = None
    cache: CacheOption = None

    @property
    def own_device(self) -> str | None:
        """Under torchrun, each rank has a GPU of its own."""
        return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if self.device == "cuda" else self.device


@dataclass(frozen=True)
class OutputOptions:
    output: Annotated[str, Option("-o", "--output", metavar="OUT", help="A folder, model.onnx or model.gguf.")]
    format: Annotated[
        str | None, Option(metavar="|".join(FILE_FORMATS), help="By default OUT or the plan's target tells.")
    ] = None
    base: BaseOption = None
    dynamic_axes: Annotated[
        list[str] | None, Option(metavar="INPUT:0,2,3", help="For ONNX: an input's free axes, or none. Repeatable.")
    ] = None
    outputs: Annotated[
        list[str] | None, Option(metavar="NAME", help="For ONNX: an output to keep, or a submodule. Repeatable.")
    ] = None
    no_check: Annotated[bool, Option("--no-check", help="Do not measure the result against the float model.")] = False

    def __post_init__(self) -> None:
        self.axes_by_input()

    def axes_by_input(self) -> dict[str, list[int]]:
        axes = {}
        for text in self.dynamic_axes or ():
            name, _, numbers = text.rpartition(":")
            words = [] if numbers == "none" else numbers.split(",")
            if not all(word.strip().isdecimal() for word in words):
                raise QuantplanError(f"Cannot read --dynamic-axes {text!r}. Give numbers, as in pixel_values:0,2,3.")
            axes[name or "*"] = list(map(int, words))
        return axes


def run_quantize(
    model: ModelOptions,
    data: DataOptions,
    out: OutputOptions,
    run: RunOptions,
    *,
    recipe: Recipe | None = None,
    plan: Plan | None = None,
    goal: GoalOptions | None = None,
    instruments: "list[Instrument] | None" = None,
) -> Result | None:
    from ..execution.ranks import launched_group, rank
    from ..pipeline import quantize

    with launched_group():
        outcome = quantize(
            model.named,
            data.data,
            out.output,
            recipe,
            plan=plan,
            format=out.format,
            base=out.base,
            **asdict(goal or GoalOptions()),
            dynamic_axes=out.axes_by_input(),
            outputs=out.outputs or None,
            samples=run.samples,
            length=data.length,
            columns=data.columns or (),
            normalize=data.normalize,
            metric=run.metric,
            check=not out.no_check,
            device=run.own_device,
            cache=run.cache or True,
            instruments=instruments or (),
            tell=note if rank() == 0 else lambda text: None,
        )
        if rank():
            return None
    if instruments:
        say("\n\n".join(map(str, instruments)) + "\n" if outcome.plan.transforms else "The plan has no transforms.\n")
    if plan is None:
        show_summary(outcome.plan)
    say("\n".join(f"{label:17}{text}" for label, text in outcome.rows().items()))
    for warning in outcome.warnings:
        warn(warning)
    return outcome.to_dict() | {"exit_status": int(outcome.has_collapsed)}
