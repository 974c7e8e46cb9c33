"""Runs Graphviz, as a script: `python layout.py svg|png < graph.dot`.

In a process of its own it can be interrupted, and neither a crash nor its font library's chatter reaches the user.
"""

import math
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

_MAX_PIXELS, _MAX_PIXELS_A_SIDE = 100_000_000, 32_000
_CLEARANCE = 4  # points between a title and an edge
TOO_LARGE_FOR_PNG = 3

Point = complex
Segment = tuple[Point, Point]


def main(kind: str) -> int:
    from pygraphviz import AGraph

    graph = AGraph(string=sys.stdin.buffer.read().decode())
    graph.layout("dot")
    segments = [segment for edge in graph.edges() for segment in _segments(edge.attr["pos"] or "")]
    for frame in list(_frames(graph)):
        _move_title(graph, frame, segments)
    if kind == "png":
        _, _, width, height = (float(points) / 72 for points in graph.graph_attr["bb"].split(","))
        most = min(math.sqrt(_MAX_PIXELS / (width * height)), _MAX_PIXELS_A_SIDE / max(width, height))
        if most < 72:
            return TOO_LARGE_FOR_PNG
        graph.graph_attr["dpi"] = min(144, int(most))
    sys.stdout.buffer.write(graph.draw(format=kind))
    return 0


def _frames(graph: Any) -> Iterator[Any]:
    for frame in graph.subgraphs():
        yield frame
        yield from _frames(frame)


def _move_title(graph: Any, frame: Any, segments: list[Segment]) -> None:
    """Graphviz runs edges through a frame's title. This slides it to a gap, or failing that puts it on top of them."""
    settings = frame.graph_attr
    left, _, right, _ = map(float, settings["bb"].split(","))
    middle = _point(settings["lp"])
    width, height = float(settings["lwidth"]) * 72, float(settings["lheight"]) * 72
    near = [
        sorted((a.real, b.real))
        for a, b in segments
        if min(a.imag, b.imag) < middle.imag + height / 2 and max(a.imag, b.imag) > middle.imag - height / 2
    ]

    def crossings(x: float) -> int:
        return sum(low - _CLEARANCE < x + width / 2 and x - width / 2 < high + _CLEARANCE for low, high in near)

    places = [middle.real + step for step in range(0, max(1, int(right + left - 2 * middle.real)), 2)]
    x = min(places, key=crossings)
    title = {key: settings[key] for key in ("fillcolor", "tooltip")}
    graph.add_node(
        f"{frame.name}title",
        label=f"<{settings['label']}>",
        pos=f"{x},{middle.imag}",
        shape="plain",
        style="filled",
        **title,
    )
    settings["label"] = ""


def _segments(spline: str) -> Iterator[Segment]:
    """An edge as short straight lines. Its position is an arrow tip, then cubic Bézier curves end to end."""
    parts = spline.replace("\\\n", "").split()
    points = [_point(part) for part in parts if part[0] not in "se"]
    steps = [step / 16 for step in range(17)]
    for a, b, c, d in (points[at : at + 4] for at in range(0, len(points) - 3, 3)):
        yield from pairwise(a * (1 - t) ** 3 + 3 * t * (1 - t) * (b * (1 - t) + c * t) + d * t**3 for t in steps)
    yield from ((points[-1], _point(part[2:])) for part in parts if part[0] == "e")


def _point(text: str) -> Point:
    return complex(*map(float, text.split(",")))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
