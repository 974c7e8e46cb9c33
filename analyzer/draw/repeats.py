"""Nests boxes by module, and folds repeated blocks into their first."""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import groupby

from ..ir.graph import Shape
from .boxes import Box, Frame, Links, Picture

_MAX_PERIOD = 16  # hybrid models repeat a pattern of several unlike blocks
_MIN_BOXES_SAVED = 3  # `fc1, fc2` reads better than `fc{1…2} x 2`
_DIGITS = re.compile(r"[0-9]+")

Stretch = list[Box]  # boxes that run one after another in one submodule


def arrange(picture: Picture, fold: bool) -> tuple[Picture, Frame]:
    """What is left to draw, and its frames."""
    folder = _Folder(picture, fold)
    root = Frame(0, folder.nest(picture.boxes, 0))
    links: Links = defaultdict(list)
    for pair, arrivals in picture.links.items():
        if ends := folder.ends(*pair):
            links[ends] += arrivals
    order = {box: index for index, box in enumerate(picture.boxes)}
    folded = {box: sorted(hidden, key=order.__getitem__) for box, hidden in folder.folded.items()}
    return replace(picture, boxes=list(root.boxes()), links=dict(links), folded=folded), root


class _Folder:
    def __init__(self, picture: Picture, fold: bool) -> None:
        self.periods = _MAX_PERIOD if fold else 0
        self.folded: dict[Box, list[Box]] = defaultdict(list)
        self.rounds: list[dict[Box, tuple[int, Box]]] = []  # for each fold: box -> its repeat, and what stands for it
        self.sources: dict[Box, list[Box]] = defaultdict(list)
        self.shapes: dict[Box, Shape] = {}
        for (source, target), arrivals in picture.links.items():
            self.sources[target].append(source)
            self.shapes.setdefault(target, arrivals[0].value.shape or ())
        self.looks: dict[Box, Hashable] = {
            box: (_DIGITS.sub("#", "".join(box.path)), box.key, box.style, box.badges, box is picture.centre)
            for box in picture.boxes
        }

    def nest(self, boxes: list[Box], depth: int) -> list[Box | Frame]:
        """The items in a module whose name has `depth` parts."""
        runs = groupby(boxes, lambda box: box.path[depth] if len(box.path) > depth + 1 else box)
        return self._items([list(run) for _, run in runs], depth)

    def ends(self, source: Box, target: Box) -> tuple[Box, Box] | None:
        """Where a link is drawn. One from a repeat to the next is not: the count says that."""
        for places in self.rounds:
            if source in places or target in places:
                (left, source), (right, target) = places.get(source, (-1, source)), places.get(target, (-1, target))
                if left != right and min(left, right) >= 0:
                    return None
        return source, target

    def _items(self, runs: list[Stretch], depth: int) -> list[Box | Frame]:
        items: list[Box | Frame] = []
        start = 0
        while start < len(runs):
            period, blocks = self._longest(runs, start)
            if blocks:
                parallel = self._fold(blocks)
                items.append(Frame(depth, self._items(runs[start : start + period], depth), len(blocks), parallel))
                start += period * len(blocks)
            else:
                run = runs[start]
                items.append(run[0] if len(run) == 1 else Frame(depth + 1, self.nest(run, depth + 1)))
                start += 1
        return items

    def _longest(self, runs: list[Stretch], start: int) -> tuple[int, list[Stretch]]:
        """The period whose repeats reach furthest from `start`, and those repeats."""
        best: tuple[int, list[Stretch]] = 0, []
        for period in range(1, min(self.periods, (len(runs) - start) // 2) + 1):
            reach = best[0] * len(best[1])
            if period > reach and period * len(blocks := self._repeats(runs, start, period)) > reach:
                best = period, blocks
        return best

    def _repeats(self, runs: list[Stretch], start: int, period: int) -> list[Stretch]:
        """The like blocks of `period` runs from `start` on, if they are worth folding."""
        blocks: list[Stretch] = []
        for at in range(start, len(runs) - period + 1, period):
            block = [box for run in runs[at : at + period] for box in run]
            if blocks and not self._alike(blocks[0], block):
                break
            blocks.append(block)
        return blocks if (len(blocks) - 1) * len(blocks[0]) >= _MIN_BOXES_SAVED else []

    def _alike(self, first: Stretch, other: Stretch) -> bool:
        """One axis may differ, as the channels in a dense block or the tokens of experts do."""
        return (
            len(first) == len(other)
            and all(
                self.looks[a] == self.looks[b] and _axes_apart(self.shapes.get(a, ()), self.shapes.get(b, ())) <= 1
                for a, b in zip(first, other, strict=True)
            )
            and self._wiring(first) == self._wiring(other)
        )

    def _wiring(self, block: Stretch) -> list[set[int | None]]:
        position = {box: index for index, box in enumerate(block)}
        return [{position.get(source) for source in self.sources[box]} for box in block]

    def _fold(self, blocks: list[Stretch]) -> bool:
        """Hides all blocks but the first. Returns whether none of them reads another."""
        places = {}
        for repeat, block in enumerate(blocks):
            for shown, box in zip(blocks[0], block, strict=True):
                places[box] = repeat, shown
                if repeat:
                    self.folded[shown] += [box, *self.folded.pop(box, ())]
        self.rounds.append(places)
        return all(places[s][0] == places[box][0] for box in places for s in self.sources[box] if s in places)


def _axes_apart(a: Shape, b: Shape) -> int:
    return sum(x != y for x, y in zip(a, b, strict=True)) if len(a) == len(b) else 2
