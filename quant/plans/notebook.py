"""How plans and their differences show themselves in Jupyter."""

from typing import TYPE_CHECKING

from analyzer.draw.boxes import Style
from analyzer.draw.notebook import table_html

from .summary import HEADER, headline, rows

if TYPE_CHECKING:
    from .compare import PlanDiff
    from .plan import Plan

FLOAT = Style("skipped: float", "#ffd699", "#b35c00", dashed=True)
QUANTIZED = Style("8 bits", "#cfe6f8", "#2f7fb8")


def plan_html(plan: "Plan") -> str:
    table = rows(plan)
    caption = [f"{plan.model.name}: {headline(plan)}", *(f"Warning: {text}" for text in plan.warnings)]
    styles = (FLOAT if row[HEADER.index("action")] == "skip" else QUANTIZED for row in table)
    return table_html(caption, HEADER, table, (style.fill for style in styles))


def diff_html(diff: "PlanDiff") -> str:
    return table_html([] if diff else [str(diff)], ("layer", "field", "old", "new"), diff.rows())
