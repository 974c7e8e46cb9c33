"""The HTML report: one file that needs no network."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

from analyzer import Facts, Opaque
from analyzer.draw.boxes import Style
from analyzer.draw.drawing import NotDrawable
from analyzer.draw.text import printable
from analyzer.draw.views import View
from analyzer.passes.blind_spots import listed

from ..files import PathLike, check_writable, write_text
from ..planning.plan import Bounds, LayerPlan, Plan
from ..planning.recipe import RecipeLike
from ..planning.summary import in_bytes
from .labels import range_text, settings, style_of
from .measures import Spread, activation_ranges, weight_ranges
from .pictures import draw_planned
from .planned_model import PlannedModel, planned_model

if TYPE_CHECKING:
    from torch import nn


class Row(NamedTuple):
    """A layer or a product of two activations."""

    name: str
    kind: str
    style: Style
    roles: Sequence[str]
    weight: str
    input: str
    bytes: int
    macs: int
    details: dict[str, str]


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
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from .charts import charts

    check_writable(path)
    with planned_model(model, example, plan, recipe, frontend, to_inputs=to_inputs, opaque=opaque) as planned:
        weights = weight_ranges(planned)
    activations = activation_ranges(planned, example, batches, to_inputs=to_inputs, opaque=opaque)
    plan, warnings = planned.plan, list(planned.plan.warnings)
    if broken := [name for name, spread in weights.items() if not isfinite(sum(spread))]:
        warnings.append(f"These layers have weights that are NaN or infinite: {listed(broken)}.")
    try:
        drawing = draw_planned(replace(planned, quantization=None), View(module=module), heading=False)
        svg, boxes = drawing.svg, drawing.boxes
    except NotDrawable as error:
        svg, boxes = "", {}
        warnings.append(f"The graph is left out. {error}")

    templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"bytes": in_bytes, "count": _count, "text": printable, "image": _image}
    rows = [*_layer_rows(planned, weights, activations), *_product_rows(planned)]
    page = templates.get_template("report.html").render(
        title=title or plan.model.name,
        plan=plan,
        totals=plan.totals,
        warnings=[*notes, *warnings],
        svg=svg,
        rows=rows,
        styles=sorted({row.style for row in rows}),
        data={"boxes": boxes, "names": [row.name for row in rows], "details": [list(r.details.items()) for r in rows]},
        charts=list(charts(plan, weights, activations)),
        missing={"weights": not weights, "activations": not activations, "tuning": not plan.measured},
    )
    write_text(path, page)
    return warnings


def _layer_rows(
    planned: PlannedModel, weights: Mapping[str, Spread], activations: Mapping[str, Bounds]
) -> Iterator[Row]:
    plan, facts = planned.plan, planned.facts
    chains = {name: item.chain for item in plan.evidence for name in item.layers}
    sharing = {name: group for group in plan.shared_inputs for name in group}
    scores = plan.measured.sensitivity if plan.measured else {}
    for name, layer in plan.layers.items():
        calls = facts.layers[facts.inferred.get(name, name)].calls
        weight, data = (str(spec or "float") for spec in settings(layer).values())
        details = {
            "Decision": f"quantized: weight {weight}; input {data}"
            if layer.quantized
            else "skipped: it stays in float",
            "Reason": layer.why,
            "Proved input range": _proved(layer.input_range, layer.single_sided),
            "Measured input range": range_text(activations[name]) if name in activations else "",
            "Weight range": range_text(weights[name][:2]) if name in weights else "",
            "Sensitivity": f"{scores[name]:.3g} ({plan.measured.metric})" if plan.measured and name in scores else "",
            "Source": listed(call.node.source for call in calls if call.node.source),
            "Size": _size(layer),
            "Shares its input with": listed(other for other in sharing.get(name, ()) if other != name),
            "Tied to": listed(layer.tied_to),
            "How its input is made": "\n".join(chains.get(name, ())),
        }
        said = {label: text for label, text in details.items() if text}
        yield Row(
            name, layer.kind, style_of(layer), layer.roles, weight, data, layer.stored_bytes, layer.size.macs, said
        )


def _product_rows(planned: PlannedModel) -> Iterator[Row]:
    for name, product in planned.plan.matmuls.items():
        operands = " \N{MULTIPLICATION SIGN} ".join(str(spec or "float") for spec in settings(product).values())
        details = {
            "Decision": f"quantized: {operands}" if product.quantized else "skipped: it stays in float",
            "Reason": product.why,
            "Proved left range": _proved(product.left.input_range, product.left.single_sided),
            "Proved right range": _proved(product.right.input_range, product.right.single_sided),
        }
        if found := planned.facts.products.get(name):
            details["Source"] = found.calls[0][0].source
        shown = operands if product.quantized else "float"
        yield Row(name, "product", style_of(product), [product.role], "none", shown, 0, product.macs, details)


def _proved(bounds: Bounds, single_sided: bool) -> str:
    return range_text(bounds) + ", single-sided" * single_sided


def _size(layer: LayerPlan) -> str:
    before, after = in_bytes(layer.size.bytes), in_bytes(layer.stored_bytes)
    return f"{layer.size.params:,} weights, {before}" + f" \N{RIGHTWARDS ARROW} {after}" * (before != after)


def _count(number: int) -> str:
    return in_bytes(number).removesuffix("B").strip()


def _image(svg: str) -> str:
    """As an image, a chart's ids and styles cannot clash with the page's."""
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
