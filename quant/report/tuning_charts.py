"""The charts of what tuning measured."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from analyzer.draw.boxes import INK
from analyzer.draw.text import printable, shortened

from ..plans.measured import Measured, Point
from ..plans.plan import Plan
from ..plans.summary import in_bytes
from .labels import FLOAT, QUANTIZED, style_of
from .plotting import GREY, Chart, Mark, chart, paint
from .scores import Score, what_was_scored

_MAX_RANKED = 12
_MAX_LABEL = 46


def tuning_charts(plan: Plan, scores: dict[str, Score]) -> Iterator[Chart]:
    measured = plan.measured
    if measured is None:
        return
    if scores:
        worst = sorted(dict.fromkeys(scores.values()), key=lambda score: -score.damage)[:_MAX_RANKED]
        caption = what_was_scored(plan, measured, scores) + " The colour is the plan's decision."
        yield chart("The most sensitive layers", caption, partial(_ranking, plan, measured, worst))
    caption = (
        f"For this plan as a whole, {measured.metric} is {_damage_text(measured.tuned)}. A prediction adds up the "
        "damage of each layer at its own setting. A measurement runs the whole plan, on data kept from the search."
    )
    if measured.goal in ("float_macs", "max_time"):
        yield chart("Damage against MACs left in float", caption, partial(_against_macs, measured))
    else:
        yield chart("Damage against size", caption, partial(_against_size, measured))


def _ranking(plan: Plan, measured: Measured, worst: list[Score], axes: Axes) -> Iterator[Mark]:
    for row, score in enumerate(worst):
        first = score.layers[0]
        (bar,) = axes.barh(row, score.damage, 0.7, **paint(style_of(plan.layers[first])))
        yield Mark(bar, [first, score.text(first, measured)], first)
    axes.set_yticks(range(len(worst)), [shortened(printable(_joined(score.layers)), _MAX_LABEL) for score in worst])
    axes.invert_yaxis()
    axes.set_xlabel(printable(measured.metric))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.grid(axis="x")


def _joined(names: Sequence[str]) -> str:
    """Such as `mlp.gate + up`."""
    first, *others = names
    if len(others) > 1:
        return f"{first} + {len(others)} more"
    module = first.rpartition(".")[0]
    return " + ".join([first, *(name.removeprefix(f"{module}.") for name in others)])


def _against_size(measured: Measured, axes: Axes) -> Iterator[Mark]:
    yield from _damages(measured, lambda point: point.bytes, axes)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: in_bytes(round(size))))
    axes.set_xlabel("size")


def _against_macs(measured: Measured, axes: Axes) -> Iterator[Mark]:
    yield from _damages(measured, lambda point: point.float_macs, axes)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("MACs left in float")


def _damages(measured: Measured, cost: Callable[[Point], float], axes: Axes) -> Iterator[Mark]:
    """Filled markers are measured, and hollow ones predicted."""
    curve = sorted(measured.curve, key=cost)
    axes.plot([cost(point) for point in curve], [point.damage for point in curve], color=GREY, linewidth=1)
    series = [
        ("other budgets", curve, "o", 4, GREY),
        ("uniform plan", [measured.uniform] if measured.uniform else [], "s", 11, FLOAT.border),
        ("this plan", [measured.tuned], "o", 7, QUANTIZED.border),
    ]
    for name, points, shape, size, colour in series:
        for point in points:
            tip = [name, f"{measured.metric} {_damage_text(point)}", _cost_text(point)]
            for how, damage in _figures(point).items():
                face, edge = (colour, INK) if how == "measured" else ("none", colour)
                (dot,) = axes.plot(cost(point), damage, shape, ms=size, mfc=face, mec=edge, label=f"{name}, {how}")
                yield Mark(dot, tip)
    lowest, highest = axes.dataLim.intervaly
    if highest > 10 * lowest > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.set_ylabel(f"{printable(measured.metric)} (lower is better)")
    axes.grid()


def _figures(point: Point) -> dict[str, float]:
    if not point.ran:
        return {"predicted": point.damage}
    if point.predicted is None:
        return {"measured": point.damage}
    return {"measured": point.damage, "predicted": point.predicted}


def _damage_text(point: Point) -> str:
    return " and ".join(f"{damage:.3g} {how}" for how, damage in _figures(point).items())


def _cost_text(point: Point) -> str:
    return f"{in_bytes(point.bytes)}, {point.weight_bits:.3g} bits a weight, {point.float_macs:.1%} of MACs in float"
