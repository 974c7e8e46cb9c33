from pathlib import Path
from typing import Annotated

from typer import Option

from ...files import check_writable
from ..console import note, warn
from ..options import FrontendOption, ModelOptions, NoWeightsOption, takes_model
from .draw import InsteadOption, ModuleOption, PlanOption, SamplesOption, load_choice


@takes_model
def command(
    model: ModelOptions,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The HTML file to write.")],
    plan: PlanOption = None,
    recipe: InsteadOption = None,
    data: Annotated[str | None, Option("--data", metavar="DATA", help="Measure activation ranges on this.")] = None,
    samples: SamplesOption = 32,
    module: ModuleOption = None,
    frontend: FrontendOption = "auto",
    no_weights: NoWeightsOption = False,
) -> None:
    """Write one HTML page with a plan's graph, layers and charts."""
    from ...report import write_report

    check_writable(output)
    given, wanted = load_choice(plan, recipe)
    source = model.load(no_weights=no_weights, weights_matter=True)
    batches = None
    if data:
        from ...sources.data import read_batches

        batches = read_batches(data, source, samples)
    notes = ["The weights are random, so their ranges and anything measured mean little."] * (
        source.weights == "random"
    )
    warnings = write_report(
        source.model,
        source.example,
        output,
        given,
        recipe=wanted,
        batches=batches,
        module=module,
        title=source.name,
        notes=notes,
        frontend=frontend,
    )
    for warning in warnings:
        warn(warning)
    note(f"Wrote {output}.")
