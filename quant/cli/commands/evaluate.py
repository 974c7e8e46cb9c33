from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from analyzer import QuantplanError

from ...plans.summary import labelled_lines
from ..console import note, say, warn
from ..options import DataOptions, ModelOptions, takes_model
from ..results import Result
from ..run_options import BaseOption, ConverterOption, DeviceOption, MetricOption


@takes_model
def command(
    model: ModelOptions,
    result: Annotated[
        Path, Argument(metavar="RESULT", help="An ONNX, GGUF, MLX, compressed-tensors or quantplan result of any tool.")
    ],
    data: DataOptions,
    labels: Annotated[
        bool, Option("--labels", help="Also give the accuracy, by each sample's subfolder or its column named label.")
    ] = False,
    samples: Annotated[int | None, Option(min=1, help="How many to judge on: 32, or 1,000 with --labels.")] = None,
    metric: MetricOption = "auto",
    device: DeviceOption = None,
    converter: ConverterOption = None,
    base: BaseOption = None,
) -> Result:
    """Measure a result against the float model that it was made from. The exit status is 1 on a collapse."""
    if not data:
        raise QuantplanError("There is no data to evaluate on. Add --data.")

    from ...pipeline.evaluate import evaluate
    from ...pipeline.outcome import FileEvaluation

    found = evaluate(
        model.named,
        result,
        data.data,
        metric,
        labels=labels,
        samples=samples,
        length=data.length,
        columns=data.columns or (),
        normalize=data.normalize,
        converter=converter,
        base=base,
        device=device,
        tell=note,
    )
    assert isinstance(found, FileEvaluation)
    say("\n".join(labelled_lines(found.rows())))
    for warning in found.warnings:
        warn(warning)
    keys = ("path", "format", "size", "float_size", "checked_by", "checked_on", "warnings")
    figures = {key: getattr(found, key) for key in keys} | {"evaluation": found.to_dict(), **found.runtime_figures}
    return figures | {"exit_status": int(found.has_collapsed)}
