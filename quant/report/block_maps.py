"""A tuned plan as maps: a column for each block, and a row for each projection in it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from string import digits
from typing import NamedTuple

from matplotlib import colormaps
from matplotlib.colors import to_hex

from analyzer.draw.boxes import INK, PLAIN, Style

from ..plans.measured import Measured
from ..plans.plan import LayerPlan, Plan
from .labels import STYLES, bits_text, settings, stored_bits, style_of
from .scores import Score, what_was_scored

_NUMBER = re.compile("[0-9]+")
_SHADES = 7
_MAX_SPREAD = 1e4  # scores this many times below the highest all get the palest shade
_NO_SCORE = PLAIN._replace(meaning="no score", dashed=True)


@dataclass
class Stack:
    """Blocks whose names differ only in their numbers."""

    columns: dict[str, str] = field(default_factory=dict)  # block -> its numbers
    rows: dict[str, dict[str, str]] = field(default_factory=dict)  # projection -> block -> layer


class BlockGrid(NamedTuple):
    stacks: dict[str, Stack]  # by pattern, such as `layers.#`
    others: list[str]  # the layers in no block


class Cell(NamedTuple):
    text: str
    style: Style
    about: str


class BlockMap(NamedTuple):
    title: str
    caption: str
    layout: BlockGrid
    cells: dict[str, Cell]  # by layer
    legend: list[Style]


def block_maps(plan: Plan, scores: dict[str, Score]) -> Iterator[BlockMap]:
    if plan.measured is None:
        return
    layout = lay_out(list(plan.layers))
    yield _bits_map(plan, layout)
    if scores:
        yield _sensitivity_map(plan, plan.measured, scores, layout)


def lay_out(names: list[str]) -> BlockGrid:
    """A numbered module is a block if a sibling holds a layer of the same name. A layer goes in its innermost one."""
    siblings = Counter((block.rstrip(digits), projection) for name in names for block, projection in _cuts(name))
    patterns = {_NUMBER.sub("#", f"{stem}0") for (stem, _), count in siblings.items() if count > 1}
    layout = BlockGrid({}, [])
    for name in names:
        for block, projection in _cuts(name):
            if (pattern := _NUMBER.sub("#", block)) in patterns:
                stack = layout.stacks.setdefault(pattern, Stack())
                stack.columns[block] = ".".join(_NUMBER.findall(block))
                stack.rows.setdefault(projection, {})[block] = name
                break
        else:
            layout.others.append(name)
    return layout


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Each numbered module around a layer, from the innermost, with the layer's name inside it."""
    for found in reversed(list(re.finditer(r"[0-9]\.", name))):
        yield name[: found.end() - 1], name[found.end() :]


def _bits_map(plan: Plan, layout: BlockGrid) -> BlockMap:
    cells = {name: _bits_cell(layer) for name, layer in plan.layers.items()}
    used = {cell.style for cell in cells.values()}
    caption = "The bits that the plan stores for each weight, scales included. The colour leaves the scales out."
    return BlockMap("Bits by block", caption, layout, cells, [style for style in STYLES if style in used])


def _bits_cell(layer: LayerPlan) -> Cell:
    bits = stored_bits(layer)
    about = f"{settings(layer)['weight'] or 'float'}, {bits:.3g} bits a weight"
    return Cell(bits_text(bits), style_of(layer), about)


def _sensitivity_map(plan: Plan, measured: Measured, scores: dict[str, Score], layout: BlockGrid) -> BlockMap:
    steps = _shades([score.damage for score in scores.values()])
    cells = dict.fromkeys(plan.layers, Cell("", _NO_SCORE, _NO_SCORE.meaning))
    for name, score in scores.items():
        shade = next(style for most, style in steps.items() if score.damage <= most)
        cells[name] = Cell("", shade, score.text(name, measured))
    legend = list(steps.values()) + ([_NO_SCORE] if len(scores) < len(cells) else [])
    return BlockMap("Sensitivity by block", what_was_scored(plan, measured, scores), layout, cells, legend)


def _shades(damages: list[float]) -> dict[float, Style]:
    """The highest damage of each shade, rising by equal factors."""
    lowest, highest = min(damages), max(0.0, *damages)
    spread = min(highest / lowest, _MAX_SPREAD) if lowest > 0 else _MAX_SPREAD
    shades = {}
    for step in range(1, _SHADES + 1):
        most = highest / spread ** (1 - step / _SHADES)
        colour = to_hex(colormaps["RdPu"](step / _SHADES - 0.1))
        shades[most] = Style(f"up to {most:.2g}", colour, colour, INK if step <= _SHADES / 2 + 1 else "#ffffff")
    return shades
