"""What a picture is made of."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..ir.graph import Node, Shape, Value

INK = "#1c2430"


class Style(NamedTuple):
    meaning: str  # for the legend; empty where a box explains itself
    fill: str
    border: str
    ink: str = INK
    dashed: bool = False


PLAIN = Style("", "#ffffff", "#8a94a3")
LAYER = Style("weighted layer", "#dde5ef", "#5b6b80")
PORT = Style("", "#3b4656", "#3b4656", "#ffffff")
OUTSIDE = Style("outside this view", "#ffffff", "#b4bcc8", "#6b7686", dashed=True)

Form = Literal["card", "pill", "dot", "tap"]
Path = tuple[str, ...]  # each part starts with its separator: (".layer1", ".0", "/add")


def module_path(name: str) -> Path:
    return tuple(f".{part}" for part in name.split(".")) if name else ()


def op_path(scope: str, op: str) -> Path:
    return (*module_path(scope), f"/{op.removeprefix('quantplan::')}")


@dataclass(frozen=True, eq=False)
class Box:
    """Stands for one node or several, such as all the calls of one layer."""

    path: Path
    nodes: tuple[Node, ...] = ()
    style: Style = PLAIN
    form: Form = "card"
    lines: tuple[str, ...] = ()
    badges: tuple[str, ...] = ()
    tooltip: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # the layers that it shows
    key: Hashable = None  # boxes fold together only if their keys are equal

    @property
    def name(self) -> str:
        return "".join(self.path)[1:]


def op_box(node: Node, detailed: bool = False) -> Box:
    lines = (node.source,) if detailed and node.source else ()
    return Box(op_path(node.scope, node.op), (node,), lines=lines, tooltip=(node.source,))


def layer_path(name: str) -> Path:
    return module_path(name) or (".(the model)",)


class Arrival(NamedTuple):
    """A tensor as a box reads it."""

    value: Value
    through: tuple[str, ...]  # the last few ops on its way that have no box


Links = dict[tuple[Box, Box], list[Arrival]]


@dataclass(eq=False)
class Frame:
    """A module's boxes, or the first of several repeats."""

    depth: int  # how many parts of its boxes' paths name it
    items: "list[Box | Frame]"
    count: int = 1
    parallel: bool = False  # no repeat reads another

    def boxes(self) -> Iterator[Box]:
        for item in self.items:
            yield from item.boxes() if isinstance(item, Frame) else (item,)


@dataclass
class Picture:
    boxes: list[Box]  # in execution order
    links: Links
    returned: frozenset[Box] = frozenset()  # their results go on, and are outputs too, as a cache is
    centre: Box | None = None
    folded: dict[Box, list[Box]] = field(default_factory=dict)  # box -> the hidden repeats of it
    unlinked: dict[Box, list[Box]] = field(default_factory=dict)  # box -> the inputs that it reads with no edge

    def members(self, boxes: Iterable[Box]) -> list[Box]:
        return [member for box in boxes for member in (box, *self.folded.get(box, ()))]

    def loops(self) -> list[tuple[Box, Box]]:
        """The links that lead back to an earlier box, and on to themselves: a shared layer's next call."""
        order = {box: index for index, box in enumerate(self.boxes)}
        leads_to = {box: 1 << index for box, index in order.items()}  # sets of boxes, as bits
        for source, target in sorted(self.links, key=lambda pair: -order[pair[0]]):
            if order[source] < order[target]:
                leads_to[source] |= leads_to[target]
        return [(source, target) for source, target in self.links if leads_to[target] >> order[source] & 1]


def shape_text(shape: Shape | None) -> str:
    return "?" if shape is None else "\N{MULTIPLICATION SIGN}".join(map(str, shape)) or "scalar"
