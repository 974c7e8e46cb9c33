from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from ...planning.compare import diff_plans
from ...planning.plan import load_plan
from ...planning.summary import headline
from ..console import say, table


def command(old: Annotated[Path, Argument(metavar="OLD")], new: Annotated[Path, Argument(metavar="NEW")]) -> None:
    """Compare two plans. The exit status is 1 if they differ."""
    before, after = load_plan(old), load_plan(new)
    changes = diff_plans(before, after)
    if not changes:
        say(str(changes))
        return
    table(("layer", "field", "old", "new"), changes.rows())
    say(f"\nold: {headline(before)}\nnew: {headline(after)}")
    raise Exit(1)
