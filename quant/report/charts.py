"""The report's charts, as SVG text."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from analyzer.draw.boxes import INK, Style
from analyzer.draw.text import printable, shortened

from ..planning.measured import Measured, Point
from ..planning.plan import Bounds, Plan
from ..planning.summary import in_bytes
from .labels import FLOAT, QUANTIZED, STYLES, style_of
from .measures import Spread

_MAX_RANKED = 12
_OTHER = Style("biases, norms and the rest", "#dfe3e9", "#8a94a3")
_SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "quantplan",
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a94a3",
    "axes.axisbelow": True,
    "grid.color": "#e8ebf0",
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


class Chart(NamedTuple):
    title: str
    caption: str
    svg: str


def charts(plan: Plan, weights: Mapping[str, Spread], activations: Mapping[str, Bounds]) -> Iterator[Chart]:
    yield _chart(
        "Size by decision", "The same layers in float, and as the plan stores them, scales included.", 1.9, _size, plan
    )
    yield _chart("MACs by decision", "Multiply-accumulates on the example input.", 1.9, _macs, plan)
    if finite := {name: spread for name, spread in weights.items() if isfinite(sum(spread))}:
        name = max(finite, key=lambda name: max(-finite[name].low, finite[name].high) / (finite[name].typical or 1))
        caption = (
            "Each layer's lowest and highest weight. The marks are a typical channel's peak: a bar that reaches "
            f"far past them needs a scale per channel. That gap is widest in {name}."
        )
        yield _chart("Weight ranges", caption, 2.9, _ranges, plan, finite)
    if measured := {name: bounds for name, bounds in activations.items() if name in plan.layers}:
        name = max(measured, key=lambda name: measured[name][1] - measured[name][0])
        caption = f"The lowest and highest value that each layer read on the data. The widest is at {name}."
        yield _chart("Activation ranges", caption, 2.9, _ranges, plan, measured)
    if plan.measured and (scores := plan.measured.sensitivity):
        caption = f"The damage when one layer alone is quantized ({plan.measured.setting}), for the most fragile."
        yield _chart("Sensitivity", caption, 2.9, _sensitivity, plan, scores, plan.measured.metric)
    if plan.measured:
        caption = "Markers are measured on data kept aside. The line is predicted, by adding up the layers' damage."
        yield _chart("Quality against size", caption, 2.9, _curve, plan.measured)


def _chart(title: str, caption: str, height: float, plot: Callable[..., None], *data: Any) -> Chart:
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it measures the text; the browser draws it
        figure = Figure((6.4, height), layout="constrained")
        plot(figure.subplots(), *data)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Chart(title, caption, text.getvalue())


def _size(axes: Axes, plan: Plan) -> None:
    # As in the plan's totals, a tied weight counts once for each setting.
    before, after = {}, {}
    for name, layer in plan.layers.items():
        weight = frozenset([name, *layer.tied_to])
        before[weight] = style_of(layer), layer.size.bytes
        after[weight, layer.weight if layer.quantized else None] = style_of(layer), layer.stored_bytes
    bars = {"before": _added([*before.values()]), "after": _added([*after.values()])}
    for total, parts in zip((plan.totals.bytes_before, plan.totals.bytes_after), bars.values(), strict=True):
        parts[_OTHER] = total - parts.total()
    _stacked(axes, bars, lambda count: in_bytes(round(count)))


def _macs(axes: Axes, plan: Plan) -> None:
    bars = {"layers": _added([(style_of(layer), layer.size.macs) for layer in plan.layers.values()])}
    if plan.matmuls:
        bars["activation\nproducts"] = _added([(style_of(each), each.macs) for each in plan.matmuls.values()])
    _stacked(axes, bars, EngFormatter(places=1).format_eng)


def _added(amounts: Sequence[tuple[Style, int]]) -> Counter[Style]:
    return Counter({style: sum(amount for each, amount in amounts if each is style) for style in STYLES})


def _stacked(axes: Axes, bars: Mapping[str, Counter[Style]], written: Callable[[float], str]) -> None:
    longest = max(parts.total() for parts in bars.values()) or 1
    starts = [0] * len(bars)
    for style in (*STYLES, _OTHER):
        if any(amounts := [parts[style] for parts in bars.values()]):
            drawn = axes.barh(list(bars), amounts, 0.6, starts, label=style.meaning, **_paint(style))
            roomy = [written(amount) if amount > longest / 7 else "" for amount in amounts]
            axes.bar_label(drawn, roomy, label_type="center", color=style.ink)
            starts = [start + amount for start, amount in zip(starts, amounts, strict=True)]
    for row, total in enumerate(starts):
        axes.text(total + longest / 80, row, written(total), va="center", weight="bold")
    axes.set(xlim=(0, longest * 1.17), ylim=(len(bars) / 2 + 0.5, len(bars) / 2 - 1.5), xticks=[])
    axes.spines["bottom"].set_visible(False)
    _legend(axes)


def _ranges(axes: Axes, plan: Plan, ranges: Mapping[str, Sequence[float]]) -> None:
    rows = [
        (at, style_of(layer), *ranges[name])
        for at, (name, layer) in enumerate(plan.layers.items(), 1)
        if name in ranges
    ]
    for style in STYLES:
        if chosen := [row for row in rows if row[1] is style]:
            places, _, lows, highs, *peaks = zip(*chosen, strict=True)
            heights = [high - low for low, high in zip(lows, highs, strict=True)]
            axes.bar(places, heights, 0.7, lows, label=style.meaning, color=style.fill, ec=style.border, lw=0.5)
            for typical in peaks:
                starts, ends = ([place + side for place in places] * 2 for side in (-0.35, 0.35))
                axes.hlines([*typical, *(-peak for peak in typical)], starts, ends, style.ink, linewidth=1.2)
    axes.use_sticky_edges = False
    axes.set_xlim(0.3, len(plan.layers) + 0.7)
    axes.axhline(0, color="#8a94a3", linewidth=0.6)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("layer, numbered as in the table")
    axes.grid(axis="y")
    _legend(axes)


def _sensitivity(axes: Axes, plan: Plan, scores: Mapping[str, float], metric: str) -> None:
    known = [name for name in scores if name in plan.layers and isfinite(scores[name])]
    worst = sorted(known, key=scores.__getitem__, reverse=True)[:_MAX_RANKED]
    for style in STYLES:
        if chosen := {row: scores[name] for row, name in enumerate(worst) if style_of(plan.layers[name]) is style}:
            axes.barh(list(chosen), list(chosen.values()), 0.7, label=style.meaning, **_paint(style))
    axes.set_yticks(range(len(worst)), [shortened(printable(name), 38) for name in worst])
    axes.invert_yaxis()
    axes.set_xlabel(printable(metric))
    axes.grid(axis="x")
    _legend(axes)


def _curve(axes: Axes, measured: Measured) -> None:
    by_macs = measured.goal == "float_macs"

    def cost(point: Point) -> float:
        return point.float_macs if by_macs else point.bytes

    curve = sorted(measured.curve, key=cost)
    if curve:
        axes.plot([*map(cost, curve)], [p.damage for p in curve], ".-", color="#8a94a3", label="best plans, predicted")
    for point, marker, size, label in (
        (measured.uniform, "s", 11, "uniform plan"),
        (measured.tuned, "o", 7, "this plan"),
    ):
        if point:
            colour = QUANTIZED.border if point is measured.tuned else FLOAT.fill
            axes.plot(
                cost(point), point.damage, marker, color=colour, markeredgecolor=INK, markersize=size, label=label
            )
    damages = [point.damage for point in (*curve, measured.tuned, measured.uniform) if point]
    if max(damages) > 10 * min(damages) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(PercentFormatter(1) if by_macs else FuncFormatter(lambda x, _: in_bytes(round(x))))
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.set(
        xlabel="MACs left in float" if by_macs else "size", ylabel=f"{printable(measured.metric)} (lower is better)"
    )
    axes.grid()
    _legend(axes)


def _paint(style: Style) -> dict[str, Any]:
    return {
        "color": style.fill,
        "edgecolor": style.border,
        "linewidth": 0.8,
        "linestyle": "--" if style.dashed else "-",
    }


def _legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.figure.legend(loc="outside upper center", ncols=3, handlelength=1.4)
