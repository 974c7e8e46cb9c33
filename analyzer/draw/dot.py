"""Writes a picture in Graphviz's language."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from typing import NamedTuple

from ..ir.graph import Value
from .boxes import INK, Arrival, Box, Frame, Picture, Style, shape_text
from .text import NUMBERS, as_tooltip, in_label, shortened, span, wrapped

SINGLE_SIDED = "#007a5a"
_EDGE, _MUTED, _BADGE, _REPEAT = "#7d8796", "#566173", "#3b4656", "#5b3a9b"
_FONT = 'fontname="Helvetica,Arial,sans-serif"'
_MAX_TITLE, _MAX_LINE, _MAX_NAME = 56, 44, 400
_AT_LEAST_ZERO = "\N{GREATER-THAN OR EQUAL TO} 0"


@dataclass(frozen=True)
class Wording:
    """What a picture says besides its boxes."""

    title: str = ""
    caption: Sequence[str] = ()
    legend: bool = True
    detail: str = "normal"
    single_sided: Callable[[Value], bool] = lambda value: False


class _Tensor(NamedTuple):
    """The label of an edge. Where several boxes read it, it is the fork."""

    source: Box
    shape: str
    single_sided: bool
    through: str


def box_id(index: int) -> str:
    return f"box{index}"


def styles(picture: Picture) -> list[Style]:
    return sorted({box.style for box in picture.boxes if box.style.meaning})


def write_dot(picture: Picture, root: Frame, wording: Wording) -> str:
    return "\n".join(_Writer(picture, root, wording).lines()) + "\n"


class _Writer:
    def __init__(self, picture: Picture, root: Frame, wording: Wording) -> None:
        self.picture, self.root, self.wording = picture, root, wording
        self.ids: dict[Box | _Tensor, str] = {box: box_id(index) for index, box in enumerate(picture.boxes)}
        self.clusters = 0
        self.readers: dict[_Tensor, list[Box]] = defaultdict(list)
        self.through: dict[_Tensor, dict[str, None]] = defaultdict(dict)
        self.loops = dict.fromkeys(picture.loops())
        for (source, target), arrivals in picture.links.items():
            if (source, target) in self.loops:
                continue
            through = ", ".join(op.rpartition("::")[2] for op in arrivals[0].through)
            shape = span(shape_text(each.value.shape) for each in arrivals)
            tensor = _Tensor(source, shape, self._is_single_sided(arrivals), through * (wording.detail == "full"))
            self.readers[tensor].append(target)
            self.through[tensor][through and f"after {through}"] = None
        # Graphviz's own edge labels bend edges and cross frames, so each tensor is a node, in a frame.
        frames = dict(_frames_around(root))
        self.tensors: dict[Frame, list[_Tensor]] = defaultdict(list)
        for index, (tensor, readers) in enumerate(self.readers.items()):
            if wording.detail != "names" and tensor.source.form != "tap":  # a tap keeps the shape
                self.ids[tensor] = f"tensor{index}"
                ends = readers if len(readers) > 1 else [tensor.source, *readers]
                levels = zip(*(frames[box] for box in ends), strict=False)
                *_, shared = takewhile(lambda level: len(set(level)) == 1, levels)
                self.tensors[shared[0]].append(tensor)

    def lines(self) -> Iterator[str]:
        yield "digraph model {"
        yield f"graph [{_FONT} fontsize=11 nodesep=0.28 ranksep=0.17 pad=0.2 newrank=true outputorder=edgesfirst]"
        yield f'node [{_FONT} fontsize=11 shape=box width=0.3 height=0.2 margin="0.1,0.03"]'
        yield f'edge [arrowsize=0.6 color="{_EDGE}"]'
        yield from self._contents(self.root, 0)
        for tensor in self.readers:
            yield from self._edges(tensor)
        for source, target in self.loops:  # written backwards, so that the rest still runs downwards
            look = f'dir=back style=dashed color="{_REPEAT}" tooltip="to the next call"'
            yield f"{self.ids[target]} -> {self.ids[source]} [{look}]"
        if heading := self._heading():
            yield f"graph [labelloc=t label=<{heading}>]"  # last, or the frames would inherit it
        yield "}"

    def _contents(self, frame: Frame, level: int) -> Iterator[str]:
        for item in frame.items:
            if isinstance(item, Box):
                yield f"{self.ids[item]} [{self._box(item, frame.depth)}]"
            else:
                yield from self._frame(item, frame.depth, level)
        for tensor in self.tensors[frame]:
            yield f"{self.ids[tensor]} [{self._tensor(tensor)}]"

    def _frame(self, frame: Frame, named: int, level: int) -> Iterator[str]:
        """`named` parts of its name already stand on the frames around it."""
        repeat = frame
        while len(frame.items) == 1 and isinstance(only := frame.items[0], Frame) and 1 in (repeat.count, only.count):
            frame, repeat = only, only if only.count > 1 else repeat
        boxes = list(frame.boxes())
        cells = [_font(title, 11, _MUTED)] if (title := self._name(boxes, named, frame.depth)) else []
        look = f'color="#c9d0da" fillcolor="{"#ffffff" if level % 2 else "#f5f7fa"}" penwidth=1'
        if repeat.count > 1:
            count = f"\N{MULTIPLICATION SIGN} {repeat.count}" + " side by side" * repeat.parallel
            cells.insert(0, f"<b>{_font(f'{count} ', 14, _REPEAT)}</b>")
            look = f'color="{_REPEAT}" fillcolor="#f7f4fc" penwidth=1.6'
        label = _table(["".join(f"<td>{cell}</td>" for cell in cells)], 0, 0)
        tooltip = as_tooltip([self._name(boxes, 0, frame.depth, _MAX_NAME)])
        self.clusters += 1
        yield f"subgraph cluster{self.clusters} {{"
        yield f'graph [label=<{label}> labeljust=l style="rounded,filled" margin=10 {look} tooltip={tooltip}]'
        yield from self._contents(frame, 1 if repeat.count > 1 else level + 1)
        yield "}"

    def _name(self, boxes: list[Box], start: int, end: int | None, most: int = _MAX_TITLE) -> str:
        if start and any(part[1:].isdigit() for part in boxes[0].path[start:end][:1]):
            start -= 1  # "layer1.0" says more than "0"
        return shortened(span("".join(box.path[start:end])[1:] for box in self.picture.members(boxes)), most)

    def _box(self, box: Box, named: int) -> str:
        members, style = self.picture.members([box]), box.style
        notes = (span(texts, NUMBERS) for texts in zip_longest(*(each.tooltip for each in members), fillvalue=""))
        common = f"id={self.ids[box]} tooltip={as_tooltip([self._name([box], 0, None, _MAX_NAME), *notes])}"
        if box.form == "dot":
            return f'{common} shape=point width=0.07 height=0.07 color="{_EDGE}"'
        title = _font(self._name([box], named, None), 12 if box.form == "card" else 10, style.ink)
        rows = [f"<b>{title}</b>" if box.names and box.form == "card" else title]
        for texts in zip_longest(*(each.lines for each in members), fillvalue=""):
            rows += [_font(line, 10, style.ink) for line in wrapped(span(texts, NUMBERS), _MAX_LINE)]
        asides = [f"also reads {shortened(each.name, _MAX_LINE)}" for each in self.picture.unlinked.get(box, ())]
        if not self.picture.returned.isdisjoint(members):
            asides.append("also an output")
        rows += [f"<i>{_font(aside, 9, style.ink)}</i>" for aside in asides]
        if box.badges:
            rows.append(_table([_badges(box.badges)], 2, 1))
        label = _table([f"<td>{row}</td>" for row in rows], 0, 1)
        width = 3.5 if box is self.picture.centre else 1.6 if style.dashed and box.form == "card" else 1
        look = f'fillcolor="{style.fill}" color="{style.border}" penwidth={width}'
        outline = "filled" + ",rounded" * (box.form != "tap") + ",dashed" * style.dashed
        return f'{common} label=<{label}> {look} style="{outline}"'

    def _is_single_sided(self, arrivals: list[Arrival]) -> bool:
        return all(not each.value.is_integer and self.wording.single_sided(each.value) for each in arrivals)

    def _about(self, tensor: _Tensor) -> str:
        return as_tooltip([tensor.shape, *self.through[tensor], "proved never negative" * tensor.single_sided])

    def _tensor(self, tensor: _Tensor) -> str:
        lines = filter(None, (tensor.through, tensor.shape + f"  {_AT_LEAST_ZERO}" * tensor.single_sided))
        colour = SINGLE_SIDED if tensor.single_sided else _MUTED
        label = _table([f"<td>{_font(line, 9, colour)}</td>" for line in lines], 0, 1)
        return f"shape=plain label=<{label}> tooltip={self._about(tensor)}"

    def _edges(self, tensor: _Tensor) -> Iterator[str]:
        look = f"tooltip={self._about(tensor)}" + f' color="{SINGLE_SIDED}" penwidth=1.7' * tensor.single_sided
        start = self.ids[tensor.source]
        if tensor in self.ids:
            yield f"{start} -> {self.ids[tensor]} [{look} arrowhead=none weight=4]"
        readers = self.readers[tensor]
        for reader in readers:
            yield f"{self.ids.get(tensor, start)} -> {self.ids[reader]} [{look} weight={1 if readers[1:] else 3}]"

    def _heading(self) -> str:
        rows = [f"<b>{_font(shortened(self.wording.title, _MAX_TITLE), 15, INK)}</b>"] if self.wording.title else []
        rows += [_font(line, 10, _MUTED) for text in self.wording.caption for line in wrapped(text, 80)]
        if self.wording.legend and (keys := list(self._legend())):
            across = 2 if len(keys) == 4 else 3
            rows.append(_table(["".join(keys[at : at + across]) for at in range(0, len(keys), across)], 4, 1))
        return _table([f"<td>{row}</td>" for row in rows], 0, 2) if rows else ""

    def _legend(self) -> Iterator[str]:
        def key(sample: str, meaning: str) -> str:
            return f'{sample}<td align="left">{_font(f"{meaning}  ", 10, INK)}</td>'

        for style in styles(self.picture):
            look = f'border="1" bgcolor="{style.fill}" color="{style.border}"' + ' style="dashed"' * style.dashed
            yield key(f'<td width="24" {look}></td>', style.meaning)
        if any(box.badges for box in self.picture.boxes):
            yield key(_badges(["role"]), "found by data flow")
        if any(tensor.single_sided for tensor in self.readers):
            yield key(f"<td><b>{_font(_AT_LEAST_ZERO, 10, SINGLE_SIDED)}</b></td>", "single-sided tensor")
        if self.loops:
            yield key(f"<td><b>{_font('- - -', 10, _REPEAT)}</b></td>", "to the next call")


def _frames_around(frame: Frame, outer: tuple[Frame, ...] = ()) -> Iterator[tuple[Box, tuple[Frame, ...]]]:
    for item in frame.items:
        yield from [(item, (*outer, frame))] if isinstance(item, Box) else _frames_around(item, (*outer, frame))


def _font(text: str, size: int, colour: str) -> str:
    return f'<font point-size="{size}" color="{colour}">{in_label(text)}</font>'


def _badges(badges: Sequence[str]) -> str:
    return "".join(f'<td bgcolor="{_BADGE}">{_font(f" {badge} ", 9, "#ffffff")}</td>' for badge in badges)


def _table(rows: Sequence[str], spacing: int, padding: int) -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table border="0" cellspacing="{spacing}" cellpadding="{padding}">{body}</table>'
