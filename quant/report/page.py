"""The HTML report: one file that needs no network."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import isfinite
from typing import TYPE_CHECKING, Any

from analyzer import Facts, Opaque
from analyzer.draw.drawing import Drawing, NotDrawable
from analyzer.draw.text import printable
from analyzer.draw.views import View
from analyzer.errors import listed

from ..files import PathLike
from ..outputs.guard import check_writable
from ..outputs.staging import write_text
from ..plans.plan import Bounds, Plan
from ..plans.recipe import RecipeLike
from ..plans.summary import in_bytes, in_units
from .measures import Spread, activation_ranges, weight_ranges
from .pictures import draw_planned
from .planned_model import PlannedModel, planned_model
from .rows import NUMBER_TYPES, layer_rows, product_rows
from .scores import scores_of
from .warning_lists import whole_lists

if TYPE_CHECKING:
    from torch import nn


def write_report(
    model: "nn.Module | Facts",
    example: Any,
    path: PathLike,
    plan: Plan | PathLike | None = None,
    *,
    recipe: RecipeLike | None = None,
    batches: Iterable[Any] | None = None,
    module: str | None = None,
    title: str = "",
    notes: Sequence[str] = (),
    frontend: str = "auto",
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> list[str]:
    """Write the report on a plan, or on what the recipe (by default `int8`) decides. Returns the page's warnings.

    Activation ranges are measured on `batches`, or taken from a calibrated model. `notes` join the warnings.
    """
    check_writable(path)
    with planned_model(model, example, plan, recipe, frontend, to_inputs=to_inputs, opaque=opaque) as planned:
        weights = weight_ranges(planned)
    activations = activation_ranges(planned, example, batches, to_inputs=to_inputs, opaque=opaque)
    warnings = list(planned.plan.warnings)
    if broken := _not_finite(weights):
        warnings.append(f"These layers have weights that are NaN or infinite: {listed(broken)}.")
    try:
        drawing = draw_planned(replace(planned, quantization=None), View(module=module), heading=False)
        svg, boxes = drawing.svg, _boxes_for_script(drawing)
    except NotDrawable as error:
        svg, boxes = "", []
        warnings.append(f"The graph is left out. {error}")

    title = title or planned.plan.model.name
    write_text(path, _page(planned, weights, activations, svg, boxes, title, [*notes, *warnings]))
    return warnings


def _boxes_for_script(drawing: Drawing) -> list[object]:
    """From input to output. Each layer in a box has its turn in the model's run."""
    turns = {name: turn for turn, name in enumerate(drawing.order)}
    return [(box, [(name, turns[name]) for name in names]) for box, names in drawing.boxes.items()]


def _not_finite(weights: Mapping[str, Spread]) -> list[str]:
    return [name for name, spread in weights.items() if not isfinite(sum(spread))]


def _page(
    planned: PlannedModel,
    weights: Mapping[str, Spread],
    activations: Mapping[str, Bounds],
    svg: str,
    boxes: list[object],
    title: str,
    warnings: list[str],
) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from .block_maps import block_maps
    from .charts import plan_charts
    from .tuning_charts import tuning_charts

    plan = planned.plan
    scores = scores_of(plan)
    rows = [*layer_rows(planned, weights, activations, scores), *product_rows(planned)]
    maps = list(block_maps(plan, scores))
    decisions = sorted({row.style for row in rows})
    templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"bytes": in_bytes, "units": in_units, "commas": "{:,}".format, "text": printable}
    return templates.get_template("report.html").render(
        title=title,
        plan=plan,
        totals=plan.totals,
        warnings=whole_lists(warnings, plan, _not_finite(weights)),
        svg=svg,
        rows=rows,
        scores=scores,
        decisions=decisions,
        styles=sorted({*decisions, *(style for each in maps for style in each.legend)}),
        data={"boxes": boxes, "rows": [row.for_script() for row in rows], "types": NUMBER_TYPES},
        maps=maps,
        charts=[*tuning_charts(plan, scores), *plan_charts(plan, weights, activations)],
        missing={"weights": not weights, "activations": not activations, "tuning": not plan.measured},
    )
