"""The charts that any plan can have: size, work and ranges."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import isfinite

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from analyzer.draw.boxes import Style

from ..plans.plan import Bounds, Plan
from ..plans.sharing import own_bytes
from ..plans.summary import in_bytes, in_units
from .labels import STYLES, range_text, style_of
from .measures import Spread
from .plotting import GREY, Chart, Mark, chart, paint

_OTHER = Style("biases, norms and the rest", "#dfe3e9", GREY)
_STACK_HEIGHT = 1.9  # inches
_BAR_WIDTH = 0.7


def plan_charts(plan: Plan, weights: Mapping[str, Spread], activations: Mapping[str, Bounds]) -> Iterator[Chart]:
    caption = "The same layers in float, and as the plan stores them, scales included."
    yield chart("Size by decision", caption, partial(_stacked, _sizes(plan), in_bytes), _STACK_HEIGHT)
    caption = "Multiply-accumulates on the example input."
    yield chart("MACs by decision", caption, partial(_stacked, _macs(plan), in_units), _STACK_HEIGHT)
    if finite := {name: spread for name, spread in weights.items() if name in plan.layers and isfinite(sum(spread))}:
        name = max(finite, key=lambda name: max(-finite[name].low, finite[name].high) / (finite[name].typical or 1))
        caption = (
            "Each layer's lowest and highest weight. The marks are a typical channel's peak: a bar that reaches "
            f"far past them needs a scale per channel. That gap is widest in {name}."
        )
        yield chart("Weight ranges", caption, partial(_weight_ranges, plan, finite))
    if seen := {name: bounds for name, bounds in activations.items() if isfinite(sum(bounds))}:
        name = max(seen, key=lambda name: seen[name][1] - seen[name][0])
        caption = f"The lowest and highest value that each layer read on the data. The widest is at {name}."
        yield chart("Activation ranges", caption, partial(_ranges, plan, seen))


def _sizes(plan: Plan) -> dict[str, Counter[Style]]:
    before: Counter[Style] = Counter()
    after: Counter[Style] = Counter()
    for name, size in own_bytes(plan).items():
        style = style_of(plan.layers[name])
        before[style] += size.before
        after[style] += size.after
    before[_OTHER] = plan.totals.bytes_before - before.total()
    after[_OTHER] = plan.totals.bytes_after - after.total()
    return {"before": before, "after": after}


def _macs(plan: Plan) -> dict[str, Counter[Style]]:
    layers: Counter[Style] = Counter()
    products: Counter[Style] = Counter()
    for layer in plan.layers.values():
        layers[style_of(layer)] += layer.size.macs
    for product in plan.matmuls.values():
        products[style_of(product)] += product.macs
    return {"layers": layers, "products": products} if plan.matmuls else {"layers": layers}


def _stacked(bars: Mapping[str, Counter[Style]], written: Callable[[int], str], axes: Axes) -> Iterator[Mark]:
    longest = max(parts.total() for parts in bars.values()) or 1
    for row, (name, parts) in enumerate(bars.items()):
        start = 0
        for style in (*STYLES, _OTHER):
            if amount := parts[style]:
                (bar,) = axes.barh(row, amount, 0.6, start, **paint(style))
                if amount > longest / 7:  # it has room for its figure
                    axes.text(start + amount / 2, row, written(amount), ha="center", va="center", color=style.ink)
                yield Mark(bar, [style.meaning, f"{name}: {written(amount)}, {amount / parts.total():.1%}"])
                start += amount
        axes.text(start + longest / 80, row, written(start), va="center", weight="bold")
    axes.set_yticks(range(len(bars)), list(bars))
    axes.set(xlim=(0, longest * 1.17), ylim=(len(bars) / 2 + 0.5, len(bars) / 2 - 1.5), xticks=[])
    axes.spines["bottom"].set_visible(False)


def _weight_ranges(plan: Plan, spreads: Mapping[str, Spread], axes: Axes) -> Iterator[Mark]:
    yield from _ranges(plan, {name: (spread.low, spread.high) for name, spread in spreads.items()}, axes)
    numbers = _numbers(plan)
    starts = [numbers[name] - _BAR_WIDTH / 2 for name in spreads]
    ends = [start + _BAR_WIDTH for start in starts]
    inks = [style_of(plan.layers[name]).ink for name in spreads]
    for sign in (1, -1):
        axes.hlines([sign * spread.typical for spread in spreads.values()], starts, ends, inks, linewidth=1.2)


def _ranges(plan: Plan, ranges: Mapping[str, Bounds], axes: Axes) -> Iterator[Mark]:
    numbers = _numbers(plan)
    for style in STYLES:
        if chosen := {name: bounds for name, bounds in ranges.items() if style_of(plan.layers[name]) is style}:
            lows = [low for low, _ in chosen.values()]
            heights = [high - low for low, high in chosen.values()]
            bars = axes.bar([numbers[name] for name in chosen], heights, _BAR_WIDTH, lows, **paint(style, 0.5))
            for bar, (name, bounds) in zip(bars, chosen.items(), strict=True):
                yield Mark(bar, [name, range_text(bounds)], name)
    axes.use_sticky_edges = False
    axes.set_xlim(0.3, len(plan.layers) + 0.7)
    axes.axhline(0, color=GREY, linewidth=0.6)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("layer, numbered as in the table")
    axes.grid(axis="y")


def _numbers(plan: Plan) -> dict[str, int]:
    return {name: number for number, name in enumerate(plan.layers, 1)}
