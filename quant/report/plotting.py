"""Turns a matplotlib plot into SVG for the page, with a name on each bar and point."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any, NamedTuple

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analyzer.draw.boxes import INK, Style
from analyzer.draw.text import printable

GREY = "#8a94a3"
_WIDTH = 6.4  # inches
_SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser has fonts for every script
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e8ebf0",
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


class Chart(NamedTuple):
    title: str
    caption: str
    svg: str


class Mark(NamedTuple):
    """A bar or a point, the lines that it shows on hover, and the layer that a click on it selects."""

    artist: Artist
    tip: Sequence[str]
    layer: str | None = None


def chart(title: str, caption: str, plot: Callable[[Axes], Iterable[Mark]], height: float = 2.9) -> Chart:
    # The salt keeps one chart's ids apart from another's, and the same from run to run.
    with matplotlib.rc_context(_SETTINGS | {"svg.hashsalt": title}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it measures the text; the browser draws it
        figure = Figure((_WIDTH, height), layout="constrained")
        axes = figure.subplots()
        marks = {f"mark{index}": mark for index, mark in enumerate(plot(axes))}
        for key, mark in marks.items():
            mark.artist.set_gid(key)
        handles, labels = axes.get_legend_handles_labels()
        if legend := dict(zip(labels, handles, strict=True)):
            figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, handlelength=1.4)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Chart(title, caption, _for_page(text.getvalue(), marks))


def paint(style: Style, linewidth: float = 0.8) -> dict[str, Any]:
    """How a bar looks, and its entry in the legend."""
    return {
        "label": style.meaning,
        "color": style.fill,
        "edgecolor": style.border,
        "linewidth": linewidth,
        "linestyle": "--" if style.dashed else "-",
    }


def _for_page(svg: str, marks: dict[str, Mark]) -> str:
    """Without matplotlib's style sheet and group ids, which would hold for the whole page."""
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :])
    return re.sub(r'<g id="([^"]*)"', lambda group: "<g" + _attributes(marks.get(group[1])), svg)


def _attributes(mark: Mark | None) -> str:
    if mark is None:
        return ""
    tip = "&#10;".join(escape(printable(line)) for line in mark.tip)
    layer = "" if mark.layer is None else f' data-layer="{escape(mark.layer)}"'
    return f' data-tip="{tip}"{layer}'
