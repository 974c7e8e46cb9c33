from pathlib import Path
from typing import Annotated

from typer import Option

from ..console import note, warn
from ..options import DataOptions, FrontendOption, ModelOptions, NoWeightsOption, takes_model
from ..results import Result
from ..shown_plan import InsteadOption, ModuleOption, PlanOption, SamplesOption, load_choice


@takes_model
def command(
    model: ModelOptions,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The HTML file to write.")],
    data: DataOptions,
    plan: PlanOption = None,
    recipe: InsteadOption = None,
    samples: SamplesOption = 32,
    module: ModuleOption = None,
    frontend: FrontendOption = "auto",
    no_weights: NoWeightsOption = False,
) -> Result:
    """Write one HTML page with a plan's graph, layers and charts. With --data, it shows measured ranges too."""
    from ...report import write_report

    given, wanted = load_choice(plan, recipe)
    source = model.load(no_weights=no_weights, weights_matter=True)
    batches = data.read(source, samples) if data else None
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
    return {"path": output}
