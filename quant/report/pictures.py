"""Draws a plan on its model's graph."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analyzer import Facts, Opaque, QuantplanError
from analyzer.draw.dot import Wording
from analyzer.draw.drawing import Drawing
from analyzer.draw.views import View

from ..files import PathLike
from ..outputs.guard import check_writable
from ..outputs.staging import replacing
from ..plans.plan import Plan
from ..plans.recipe import RecipeLike
from ..plans.summary import in_bytes
from .labels import plan_boxes
from .planned_model import PlannedModel, planned_model
from .quantizers import input_taps, with_own_quantizers

if TYPE_CHECKING:
    from torch import nn

_FORMATS = ("svg", "png", "dot")


class PlanDrawing(Drawing):
    def save(self, path: PathLike) -> None:
        """As SVG, PNG or dot, by the file's suffix."""
        content = getattr(self, picture_format(path))
        with replacing(path) as scratch:
            scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def picture_format(path: PathLike) -> str:
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise QuantplanError(f"Cannot tell what kind of picture {path} is. End its name in .svg, .png or .dot.")
    check_writable(path)
    return kind


def draw(
    model: "nn.Module | Facts",
    example: Any = None,
    plan: Plan | PathLike | None = None,
    *,
    recipe: RecipeLike | None = None,
    view: str = "layers",
    ops: Sequence[str] = (),
    module: str | None = None,
    around: str | None = None,
    radius: int = 2,
    detail: str = "normal",
    fold: bool = True,
    frontend: str = "auto",
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> PlanDrawing:
    """A picture of the plan, or of what the recipe (by default `int8`) decides. It has `save(path)`.

    A prepared model is drawn with its quantizers. Facts in place of the model and example save capturing it again.
    """
    chosen = View(view, ops, module, around, radius, detail, fold)
    with planned_model(model, example, plan, recipe, frontend, to_inputs=to_inputs, opaque=opaque) as planned:
        return draw_planned(planned, chosen)


def draw_planned(planned: PlannedModel, view: View, heading: bool = True) -> PlanDrawing:
    facts, plan, quantization = planned.facts, planned.plan, planned.quantization
    boxes, taps = plan_boxes(facts, plan, view.detail), None
    if quantization:
        boxes = [with_own_quantizers(box, quantization, view.detail) for box in boxes]
        taps = input_taps(facts, quantization, view.detail)
    title = f"{plan.model.name}, prepared" if quantization else plan.model.name
    wording = Wording(
        title=title if heading else "",
        caption=_caption(planned) if heading else (),
        legend=heading,
        detail=view.detail,
        single_sided=lambda value: facts.ranges[value].single_sided,
    )
    return PlanDrawing(view.picture(facts.graph, boxes, taps), wording, view.fold)


def _caption(planned: PlannedModel) -> list[str]:
    totals = planned.plan.totals
    lines = [
        f"{totals.quantized:,} of {totals.layers:,} layers and {totals.macs_quantized:.1%} of MACs quantized, "
        f"{in_bytes(totals.bytes_before)} \N{RIGHTWARDS ARROW} {in_bytes(totals.bytes_after)}"
    ]
    if unseen := len(planned.facts.inferred):
        lines.append(f"{unseen:,} expert layers are not drawn, as the example never reached them")
    return lines
