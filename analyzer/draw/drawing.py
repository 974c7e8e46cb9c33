"""A picture that is ready for Graphviz."""

import re
import subprocess
import sys
from collections import Counter
from functools import cached_property

from ..errors import QuantplanError
from . import layout
from .boxes import Box, Picture, Style
from .dot import Wording, box_id, styles, write_dot
from .focus import inside
from .links import with_inputs_named
from .repeats import arrange

# Graphviz's time grows faster than the square of either.
MAX_BOXES = 1200
MAX_EDGE_STEPS = 4000
_MAX_SECONDS = 120


class NotDrawable(QuantplanError):
    """A view that Graphviz cannot lay out, or not in reasonable time."""


class Drawing:
    """Has `svg`, `png` and `dot`, and shows itself in Jupyter."""

    def __init__(self, picture: Picture, wording: Wording, fold: bool = True) -> None:
        self.order = [name for box in picture.boxes for name in box.names]  # of the layers, as they run
        self._picture, root = arrange(picture, fold)
        if _edge_steps(self._picture) > MAX_EDGE_STEPS:
            self._picture = with_inputs_named(self._picture)
        _check_size(self._picture, fold)
        self.dot = write_dot(self._picture, root, wording)

    @property
    def boxes(self) -> dict[str, list[str]]:
        """For each box, by its id in the SVG, the layers that it stands for."""
        members = (self._picture.members([box]) for box in self._picture.boxes)
        return {box_id(index): [name for box in boxes for name in box.names] for index, boxes in enumerate(members)}

    @property
    def legend(self) -> list[Style]:
        return styles(self._picture)

    @cached_property
    def svg(self) -> str:
        text = _render(self.dot, "svg").decode()
        # Graphviz's own titles would show as tooltips such as "box3->box4".
        return re.sub(r"<title>[^<]*</title>\n|<!--.*?-->\n", "", text[text.index("<svg") :])

    @cached_property
    def png(self) -> bytes:
        return _render(self.dot, "png")

    def _repr_html_(self) -> str:
        return f'<div style="max-height: 900px; overflow: auto">{self.svg}</div>'

    def __repr__(self) -> str:
        return f"<Drawing of {len(self._picture.boxes)} boxes>"


def _render(dot: str, kind: str) -> bytes:
    cure = "Draw one part, with --module NAME or --around LAYER."
    command = [sys.executable, layout.__file__, kind]
    try:
        done = subprocess.run(command, input=dot.encode(), capture_output=True, timeout=_MAX_SECONDS)
    except subprocess.TimeoutExpired:
        raise NotDrawable(f"Graphviz found no layout in {_MAX_SECONDS} seconds. {cure}") from None
    if done.returncode == layout.TOO_LARGE_FOR_PNG:
        raise NotDrawable("This picture is too large for a PNG. Write an .svg, or draw one part with --module NAME.")
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise NotDrawable(f"Graphviz failed with status {done.returncode} ({cause}). {cure}")
    return done.stdout


def _check_size(picture: Picture, folded: bool) -> None:
    if excess := _excess(picture):
        held = Counter("".join(box.path[:end])[1:] for box in picture.boxes for end in range(1, len(box.path)))
        small = (name for name, count in held.most_common() if count <= MAX_BOXES // 4)
        part = next((name for name in small if not _excess(inside(picture, name))), "NAME")
        raise NotDrawable(
            f"This view is too large to lay out: it has {excess}. "
            + ("Draw" if folded else "Drop --no-fold, or draw")
            + f" one part, with --module {part} or --around LAYER."
        )


def _excess(picture: Picture) -> str:
    if len(picture.boxes) > MAX_BOXES:
        return f"{len(picture.boxes):,} boxes, over the limit of {MAX_BOXES:,}"
    if (steps := _edge_steps(picture)) > MAX_EDGE_STEPS:
        return f"edges that span {steps:,} rows, over the limit of {MAX_EDGE_STEPS:,}"
    return ""


def _edge_steps(picture: Picture) -> int:
    """Graphviz places a hidden node in each row that an edge passes."""
    order = {box: index for index, box in enumerate(picture.boxes)}
    row: Counter[Box] = Counter()
    for source, target in sorted(picture.links, key=lambda pair: order[pair[1]]):
        if order[source] < order[target]:
            row[target] = max(row[target], row[source] + 1)
    # A box that reads nothing sinks to its first reader.
    first: dict[Box, int] = {}
    for source, target in picture.links:
        if not row[source]:
            first[source] = min(first.get(source, row[target]), row[target])
    return sum(
        abs(row[target] - (first[source] - 1 if source in first else row[source])) for source, target in picture.links
    )
