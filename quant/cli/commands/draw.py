from pathlib import Path
from typing import Annotated

from typer import Option

from analyzer.draw.views import View

from ...planning.planner import make_plan
from ..console import note, warn
from ..options import DataOptions, FrontendOption, ModelOptions, NoWeightsOption, takes_model
from ..results import Result
from ..shown_plan import InsteadOption, ModuleOption, PlanOption, SamplesOption, load_choice


@takes_model
def command(
    model: ModelOptions,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="An .svg, .png or .dot file.")],
    data: DataOptions,
    plan: PlanOption = None,
    recipe: InsteadOption = None,
    view: Annotated[str, Option(metavar="layers|ops", help="Weighted layers and merges, or every op.")] = "layers",
    op: Annotated[list[str] | None, Option(metavar="NAME", help="Draw only this op. Repeatable.")] = None,
    module: ModuleOption = None,
    around: Annotated[str | None, Option(metavar="LAYER", help="Draw only this layer's neighbourhood.")] = None,
    radius: Annotated[int, Option(min=0, help="How many steps that neighbourhood reaches.")] = 2,
    detail: Annotated[str, Option(metavar="names|normal|full", help="How much each label holds.")] = "normal",
    fold: Annotated[bool, Option(help="Draw repeated blocks once.")] = True,
    prepared: Annotated[bool, Option("--prepared", help="Draw the prepared model, with its quantizers.")] = False,
    samples: SamplesOption = 32,
    frontend: FrontendOption = "auto",
    no_weights: NoWeightsOption = False,
) -> Result:
    """Draw a plan on the model's graph. With --data, draw the prepared model, calibrated on that."""
    from ...report.pictures import draw_planned, picture_format
    from ...report.planned_model import planned_model

    picture_format(output)
    chosen = View(view, op or (), module, around, radius, detail, fold)
    given, wanted = load_choice(plan, recipe)
    source = model.load(no_weights=no_weights, weights_matter=bool(data))
    shown = source.model
    if prepared or data:
        from ...rounding import calibrate
        from ...runtime import prepare

        batches = data.read(source, samples) if data else None
        shown = prepare(shown, given or make_plan(shown, source.example, wanted or "int8", frontend), source.example)
        if batches is not None:
            calibrate(shown, batches)
        given = wanted = None
    with planned_model(shown, source.example, given, wanted, frontend) as planned:
        drawing = draw_planned(planned, chosen)
    drawing.save(output)
    for warning in planned.plan.warnings:
        warn(warning)
    note(f"Wrote {output}, with {len(drawing.boxes):,} boxes.")
    return {"path": output, "boxes": len(drawing.boxes)}
