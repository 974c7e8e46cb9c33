"""A model card for the hub. It holds none of the user's data and no local path, and names in it stay text."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from html import escape
from math import isfinite
from pathlib import Path
from urllib.parse import quote

from analyzer import QuantplanError
from analyzer.draw.text import printable

from ..outputs.declarations import chart_name, is_signed
from ..outputs.guard import check_writable
from ..outputs.staging import write_text
from ..plans.summary import in_bytes
from ..sources.models.lineage import HUB, Lineage, lineage_of
from ..writers.writer import Usage, Writer
from .card_chart import draw_damage
from .outcome import NO_DATA, Outcome

_MARKUP = re.compile(r"[\\`*\[\]|#!~$]|(?<![^\W_])_|_(?![^\W_])")
_METHOD = ("checked by", "checked on", "judged by")


def check_card(path: Path) -> None:
    """The card itself may be anyone's, since the user has named it. Its chart may not."""
    if os.path.lexists(path) and not path.is_file():
        raise QuantplanError(f"Cannot write the card {path}: it is a folder or a device. Name a file, as README.md.")
    check_writable(chart := path.with_name(chart_name(path.name)))
    if os.path.lexists(chart) and not is_signed(chart):
        raise QuantplanError(f"Cannot write {chart} for the card: quantplan did not write that file. Move it away.")


class Card:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    @cached_property
    def lineage(self) -> Lineage:
        return lineage_of(self._writer.original.source)

    def write(self, path: Path, outcomes: Sequence[Outcome], home: Path) -> list[str]:
        """With its chart beside it. `home` is the folder that it will be in. Returns warnings."""
        outcomes, chart = sorted(outcomes, key=lambda outcome: outcome.size), path.with_name(chart_name(path.name))
        measured = [each for each in outcomes if each.evaluation and isfinite(each.evaluation.damage)]
        if measured:
            draw_damage(chart, measured)
        elif is_signed(chart):
            chart.unlink()
        sections = [
            self._front_matter(outcomes[0]),
            f"# {_text(self.lineage.name)}, quantized",
            self._introduction(outcomes),
            _table(outcomes, home),
            *_companions(outcomes, home),
            *([f"![Damage against size]({quote(chart.name)})"] if measured else []),
            "## How it was made and measured",
            *_method(outcomes),
            "## Run it",
            *self._commands(outcomes, home),
        ]
        write_text(path, "\n\n".join(section.strip() for section in sections) + "\n")
        return self.lineage.faults

    def _front_matter(self, outcome: Outcome) -> str:
        lineage, side_files = self.lineage, self._writer.side_files
        library = "sentence-transformers" if side_files and "modules.json" in side_files.paths else self._writer.library
        tags = dict.fromkeys([outcome.format, "quantized", "quantplan"])
        return lineage.front_matter(library_name=library, tags=list(tags))

    def _introduction(self, outcomes: Sequence[Outcome]) -> str:
        model, base = _text(self.lineage.name), self.lineage.base_model
        if base:
            link = f"[{_text(base)}]({HUB}/{quote(base)})"
            model = link if self.lineage.relation == "quantized" else f"{model}, which comes from {link}"
        sizes = f" in {len(outcomes)} sizes" if len(outcomes) > 1 else ""
        return (
            f"This is {model}. quantplan has quantized it{sizes}, to the format `{outcomes[0].format}`. "
            f"In float it takes {in_bytes(outcomes[0].float_size)}."
        )

    def _commands(self, outcomes: Sequence[Outcome], home: Path) -> Iterator[str]:
        yield "Download the files, and go to the folder that has this card."
        usages = [
            self._writer.usage([_name(file, each.files[0], home) for file in each.files], each.plan)
            for each in outcomes
        ]
        for ways in zip(*usages, strict=False):  # those that all sizes have
            yield f"With {ways[0].runtime}:"
            yield from map(_fenced, ways)


def _table(outcomes: Sequence[Outcome], home: Path) -> str:
    rows = []
    for outcome in outcomes:
        name = _name(outcome.files[0], outcome.files[0], home)
        figures = {label: _text(text) for label, text in outcome.rows().items() if label not in (*_METHOD, "size")}
        size = f"{in_bytes(outcome.size)} ({outcome.size:,} bytes)"
        rows.append({"file": _link(name), "size": size, **figures})
    labels = list(dict.fromkeys(label for row in rows for label in row))
    lines = [[label[0].upper() + label[1:] for label in labels], ["---"] * len(labels)]
    lines += [[row.get(label, "") for label in labels] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _companions(outcomes: Sequence[Outcome], home: Path) -> Iterator[str]:
    """Such as an mmproj file, or the other parts of a split one."""
    names = {
        file: _name(file, each.files[0], home)
        for each in outcomes
        for file in each.files[1:]
        if file.parent == each.files[0].parent
    }
    if names:
        files = (f"{_link(name)} ({in_bytes(file.stat().st_size)})" for file, name in names.items())
        yield f"These files go with it: {', '.join(files)}."


def _method(outcomes: Sequence[Outcome]) -> Iterator[str]:
    data = outcomes[0].calibrated_on
    yield "It needed no calibration." if data == NO_DATA else f"It was calibrated on {_text(data)}."
    methods = defaultdict(list)
    for outcome in outcomes:
        if outcome.evaluation:
            methods[tuple(_text(outcome.rows()[label]) for label in _METHOD)].append(in_bytes(outcome.size))
    for (by, on, metric), sizes in methods.items():
        whose = f" for {' and '.join(sizes)}" if len(methods) > 1 else ""
        yield f"The figures{whose} compare it with the float model, by {by}. They are of {on}. The damage is {metric}."
    if any(outcome.evaluation and outcome.evaluation.verdict == "unknown" for outcome in outcomes):
        yield "Where the verdict is unknown, the check could not judge the whole file. It may be worse than it says."
    if not any(outcome.evaluation for outcome in outcomes):
        yield "Its quality was not measured."
    if any(outcome.has_collapsed for outcome in outcomes):
        yield "**A file whose verdict is collapsed no longer computes what the float model does. Do not use it.**"


def _name(file: Path, first: Path, home: Path) -> str:
    """From the card's folder. A result that lies elsewhere is taken to be beside the card."""
    file, first, home = (Path(os.path.abspath(each)) for each in (file, first, home))
    name = Path(os.path.relpath(file, home if first.is_relative_to(home) else first.parent)).as_posix()
    name = file.name if name.startswith("../") else name  # it is beside what a link leads to
    return name if name == "." else f"./{name}"


def _link(name: str) -> str:
    return "This folder" if name == "." else f"[{_text(name.removeprefix('./'))}]({quote(name)})"


def _text(text: str) -> str:
    return escape(_MARKUP.sub(r"\\\g<0>", printable(text)), quote=False)


def _fenced(usage: Usage) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`*", usage.code))))
    return f"{fence}{usage.language}\n{usage.code}\n{fence}"
