"""How plans and their differences show themselves in Jupyter."""

from analyzer.draw.notebook import table_html

from ..planning.compare import PlanDiff
from ..planning.plan import Plan
from ..planning.summary import HEADER, headline, rows
from .labels import FLOAT, QUANTIZED


def plan_html(plan: Plan) -> str:
    table = rows(plan)
    caption = [f"{plan.model.name}: {headline(plan)}", *(f"Warning: {text}" for text in plan.warnings)]
    styles = (FLOAT if row[HEADER.index("action")] == "skip" else QUANTIZED for row in table)
    return table_html(caption, HEADER, table, (style.fill for style in styles))


def diff_html(diff: PlanDiff) -> str:
    return table_html([] if diff else [str(diff)], ("layer", "field", "old", "new"), diff.rows())
