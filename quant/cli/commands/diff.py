from pathlib import Path
from typing import Annotated

from typer import Argument

from ...plans.compare import diff_plans
from ...plans.plan import load_plan
from ...plans.summary import headline
from ..console import say, table
from ..results import Result


def command(old: Annotated[Path, Argument(metavar="OLD")], new: Annotated[Path, Argument(metavar="NEW")]) -> Result:
    """Compare two plans. The exit status is 1 if they differ."""
    before, after = load_plan(old), load_plan(new)
    changes = diff_plans(before, after)
    if changes:
        table(("layer", "field", "old", "new"), changes.rows())
    say(f"\nold: {headline(before)}\nnew: {headline(after)}" if changes else str(changes))
    return {"changes": [change._asdict() for change in changes], "exit_status": int(bool(changes))}
