"""How a plan shows itself in Jupyter."""

from analyzer.draw.boxes import Style
from analyzer.draw.notebook import table_html

from .summary import HEADER, Summarized, headline, rows

FLOAT = Style("skipped: float", "#ffd699", "#b35c00", dashed=True)
QUANTIZED = Style("8 bits", "#cfe6f8", "#2f7fb8")


def plan_html(plan: Summarized) -> str:
    table = rows(plan)
    caption = [f"{plan.model.name}: {headline(plan)}", *(f"Warning: {text}" for text in plan.warnings)]
    styles = (FLOAT if row[HEADER.index("action")] == "skip" else QUANTIZED for row in table)
    return table_html(caption, HEADER, table, (style.fill for style in styles))
