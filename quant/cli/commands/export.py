from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...backends import Gap, export_plan
from ...backends.toolkits import NAMES
from ...plans.name_patterns import fold
from ...plans.plan import load_plan
from ...plans.summary import in_bytes
from ..console import note, say, table, warn
from ..results import Result


def command(
    plan_file: Annotated[Path, Argument(metavar="PLAN")],
    to: Annotated[str, Option(metavar="|".join(NAMES), help="The toolkit that will read the file.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="Write the toolkit's file here.")],
) -> Result:
    """Write a plan as another toolkit's recipe, and list what that toolkit cannot do."""
    plan = load_plan(plan_file)
    export = export_plan(plan, to, output)
    if export.gaps:
        table(("layer", "count", "size", "share", "planned", "exported", "why"), _rows(export.gaps))
        say()
    say(f"{to} will quantize {len(export.layers)} of the plan's {plan.totals.quantized} quantized layers.")
    if lost := [gap for gap in export.gaps if gap.in_float]:
        warn(f"{len(lost)} of them stay in float, with {sum(gap.share for gap in lost):.1%} of the model's bytes.")
    for text in export.notes:
        warn(text)
    note(f"Wrote {output}.")
    return {"output": output, "layers": export.layers, "gaps": list(map(asdict, export.gaps)), "notes": export.notes}


def _rows(gaps: list[Gap]) -> list[tuple[str, ...]]:
    by_layer = {gap.layer: gap for gap in gaps}
    outcomes = {gap.layer: (gap.planned, gap.exported, gap.why) for gap in gaps}
    rows: list[tuple[str, ...]] = []
    for label, names in fold(outcomes).items():
        size, share = sum(by_layer[name].bytes for name in names), sum(by_layer[name].share for name in names)
        rows.append((label, str(len(names)), in_bytes(size), f"{share:.1%}", *outcomes[names[0]]))
    return rows
