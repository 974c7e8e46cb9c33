"""How commands show a plan."""

from ..planning.plan import Plan
from ..planning.summary import HEADER, headline, rows
from .console import say, table, warn


def show_plan(plan: Plan) -> None:
    table(HEADER, rows(plan))
    say(f"\n{headline(plan)}")
    for warning in plan.warnings:
        warn(warning)
