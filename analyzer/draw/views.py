"""Which of a graph's nodes a picture shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import QuantplanError, suggest
from ..ir.graph import Graph
from . import focus
from .boxes import Box, Picture, op_box, op_path
from .links import Taps, connect, tapped

VIEWS = ("layers", "ops")
DETAILS = ("names", "normal", "full")


@dataclass(frozen=True)
class View:
    view: str = "layers"
    ops: Sequence[str] = ()
    module: str | None = None
    around: str | None = None
    radius: int = 2
    detail: str = "normal"
    fold: bool = True

    def __post_init__(self) -> None:
        for what, given, known in (("view", self.view, VIEWS), ("detail", self.detail, DETAILS)):
            if given not in known:
                raise QuantplanError(f"Unknown {what} {given!r}. Use one of: {', '.join(known)}.")

    def picture(self, graph: Graph, layers: Sequence[Box], taps: Taps | None = None) -> Picture:
        picture = connect(graph, self._boxes(graph, layers), name_merges=not self.ops)
        if taps:
            picture = tapped(picture, taps)
        if self.module is not None:
            picture = focus.inside(picture, self.module)
        if self.around is not None:
            picture = focus.around(picture, self.around, self.radius)
        return picture

    def _boxes(self, graph: Graph, layers: Sequence[Box]) -> Sequence[Box]:
        if self.view == "layers" and not self.ops:
            return layers
        chosen = [self.ops] if isinstance(self.ops, str) else self.ops
        for op in chosen:
            if not graph.find(op):
                raise QuantplanError(f"This model runs no op {op!r}.{suggest(op, sorted({n.op for n in graph}))}")
        nodes = dict.fromkeys(graph.find(*chosen) if chosen else graph)
        # Each call gets a box of its own here, like the ops around it.
        calls = [replace(box, nodes=(node,)) for box in layers for node in box.nodes if node in nodes]
        taken = {box.nodes[0] for box in calls}
        return [
            *map(_named_by_op, calls),
            *(op_box(node, self.detail == "full") for node in nodes if node not in taken),
        ]


def _named_by_op(box: Box) -> Box:
    node = box.nodes[0]
    if box.name == node.scope:
        return replace(box, path=op_path(node.scope, node.op))
    return box if box.path[-1].startswith("/") else replace(box, lines=(node.op, *box.lines))
