"""A card's chart: the measured damage of each file against its size."""

from collections.abc import Sequence
from pathlib import Path

from analyzer.draw.text import printable

from ..outputs.declarations import signature
from ..outputs.staging import replacing
from ..plans.summary import in_bytes
from .outcome import Outcome

_BLUE, _GREY = "#2563eb", "#6b7280"


def draw_damage(path: Path, outcomes: Sequence[Outcome]) -> None:
    """Of outcomes that were checked, from the smallest up."""
    from matplotlib.figure import Figure

    points = {each.size: each.evaluation for each in outcomes if each.evaluation}
    figure = Figure((5.6, 3), dpi=120)
    figure.subplots_adjust(left=0.15, right=0.97, top=0.95, bottom=0.17)
    axes, in_float = figure.subplots(), (outcomes[0].float_size, 0)
    axes.plot(list(points), [each.damage for each in points.values()], "o-", color=_BLUE, clip_on=False)
    axes.plot(*in_float, "s", color=_GREY, clip_on=False)
    for text, point in (*((in_bytes(size), (size, each.damage)) for size, each in points.items()), ("float", in_float)):
        axes.annotate(text, point, xytext=(5, 5), textcoords="offset points", fontsize=9)
    axes.margins(0.15)
    axes.set(xlabel="Size", ylim=(0, None))
    axes.set_ylabel(f"{printable(points[outcomes[0].size].metric)} (lower is better)", parse_math=False)
    axes.xaxis.set_major_formatter(lambda size, _: in_bytes(int(size)).replace(".0 ", " "))
    axes.locator_params(nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", metadata={"Software": signature(path.name)})
