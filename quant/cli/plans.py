"""How commands show a plan."""

from ..plans.measured import Measured, Point
from ..plans.plan import Plan
from ..plans.summary import HEADER, headline, in_bytes, rows
from .console import note, say, table, warn
from .results import Result


def show_plan(plan: Plan) -> None:
    table(HEADER, rows(plan))
    say()
    show_summary(plan)


def show_summary(plan: Plan) -> None:
    say(headline(plan))
    for warning in plan.warnings:
        warn(warning)
    if plan.measured:
        _show_measured(plan.measured)


def plan_result(plan: Plan) -> Result:
    return {"totals": plan.totals.model_dump(), **plan.model_dump(exclude={"evidence"})}


def _show_measured(measured: Measured) -> None:
    def row(name: str, point: Point) -> tuple[str, ...]:
        costs = f"{point.weight_bits:.2f}", f"{point.float_macs:.1%}", in_bytes(point.bytes)
        return name, *costs, f"{point.predicted:.3g}", f"{point.damage:.3g}" if point.ran else "not run"

    header = "plan", "weight bits", "float MACs", "size", f"predicted {measured.metric}", "on data kept aside"
    points = {"tuned": measured.tuned, "uniform": measured.uniform}
    say()
    table(header, [row(name, point) for name, point in points.items() if point])
    say()
    if measured.tuned.time is not None:
        say(f"The tuned plan takes {measured.tuned.time:.2f} of the float model's time on this machine.")
    if measured.tuned == measured.uniform:
        note("Nothing that was tried beat the uniform plan, so this is that plan.")
