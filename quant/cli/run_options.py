"""What `quantize`, `apply` and `tune` share: their options, and the way to the result."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from analyzer import QuantplanError

from ..plans.recipe import Recipe
from ..plans.summary import labelled_lines
from ..writers import FILE_FORMATS
from .console import note, say, warn
from .options import DataOptions, ModelOptions
from .plans import show_summary
from .results import Result

if TYPE_CHECKING:
    from ..transforms import Instrument

BaseOption = Annotated[Path | None, Option(metavar="F16.gguf", help="For GGUF: the model, if it is converted already.")]
ConverterOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="For GGUF: a checkout of llama.cpp. By default $LLAMA_CPP, or one is fetched."),
]
MetricOption = Annotated[str, Option(metavar="auto|kl|error|cosine|boxes", help="What judges the damage.")]
DeviceOption = Annotated[str | None, Option(help="Where each block runs, such as cuda or mps.")]
CacheOption = Annotated[Path | None, Option(metavar="FOLDER", help="Keep scores here, not in ~/.cache/quantplan.")]


@dataclass(frozen=True)
class GoalOptions:
    """Each is a list, or a second one would silently take the place of the first."""

    weight_bits: Annotated[
        list[float] | None, Option(metavar="BITS", help="Goal: at most these bits per weight, on average.")
    ] = None
    size: Annotated[
        list[str] | None, Option(metavar="4.2GB", help="Goal: at most this size. Repeatable, with {size} in -o.")
    ] = None
    float_macs: Annotated[
        list[float] | None, Option(metavar="SHARE", help="Goal: at most this share of MACs in float, 0 to 1.")
    ] = None
    max_time: Annotated[
        list[float] | None, Option(metavar="SHARE", help="Goal: at most this share of float's time, as ONNX.")
    ] = None
    max_kl: Annotated[
        list[float] | None, Option(metavar="DAMAGE", help="Goal: the smallest model with at most this damage.")
    ] = None

    def others(self) -> dict[str, Any]:
        """Those that are no size, by keyword."""
        given = {name: values for name, values in asdict(self).items() if values and name != "size"}
        if repeated := [name.replace("_", "-") for name, values in given.items() if len(values) > 1]:
            raise QuantplanError(f"--{repeated[0]} is given twice. Give one, or repeat --size for several results.")
        return {name: values[0] for name, values in given.items()}


@dataclass(frozen=True)
class RunOptions:
    samples: Annotated[
        int | None, Option(min=1, help="How many to calibrate on: 64, or 24 with --quick. Others check the result.")
    ] = None
    quick: Annotated[bool, Option("--quick", help="Take the least time, at some cost in quality.")] = False
    own_text: Annotated[
        float | None,
        Option(metavar="SHARE", help="How much of the samples a language model writes itself. Usually a third."),
    ] = None
    metric: MetricOption = "auto"
    device: DeviceOption = None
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
    card: Annotated[Path | None, Option(metavar="README.md", help="Write a model card for the hub.")] = None
    converter: ConverterOption = None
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
    plan: Path | None = None,
    goal: GoalOptions = GoalOptions(),
    instruments: "list[Instrument] | None" = None,
) -> Result | None:
    from ..execution.ranks import launched_group, rank
    from ..pipeline import quantize

    with launched_group():
        result = quantize(
            model.named,
            data.data,
            out.output,
            recipe,
            plan=plan,
            format=out.format,
            base=out.base,
            converter=out.converter,
            card=out.card,
            size=goal.size or None,
            **goal.others(),
            dynamic_axes=out.axes_by_input(),
            outputs=out.outputs or None,
            samples=run.samples,
            own_text=run.own_text,
            quick=run.quick,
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
    outcomes = result if isinstance(result, list) else [result]
    if instruments:
        has_transforms = outcomes[0].plan.transforms
        say("\n\n".join(map(str, instruments)) + "\n" if has_transforms else "The plan has no transforms.\n")
    for outcome in outcomes:
        if len(outcomes) > 1:
            say(f"\n{outcome.path}", "bold")
        if plan is None:
            show_summary(outcome.plan)
        say("\n".join(labelled_lines(outcome.rows())))
        for warning in outcome.warnings:
            warn(warning)
    figures = [outcome.to_dict() for outcome in outcomes]
    status = {"exit_status": int(any(outcome.has_collapsed for outcome in outcomes))}
    return (figures[0] if len(figures) == 1 else {"results": figures}) | status
