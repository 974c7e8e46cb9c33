"""Printing. Users' text stays text: no markup is read, and control characters are shown, not sent."""

import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from analyzer.draw.text import printable

warned: set[str] = set()  # by this command. What is said early in a long run is in its outcome too.


def say(text: str = "", style: str = "") -> None:
    """A result, on standard output."""
    _print(text, style, stderr=False)


def note(text: str) -> None:
    _print(text, "", stderr=True)


def warn(text: str) -> None:
    if text not in warned:
        warned.add(text)
        _print(f"warning: {text}", "yellow", stderr=True)


def error(text: str) -> None:
    _print(f"error: {text}", "red", stderr=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """One line per row and nothing cut short, so that names can be copied and searched for."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    padded = [
        "  ".join(c + " " * (w - cell_len(c)) for c, w in zip(line, widths, strict=True)).rstrip() for line in lines
    ]
    say(padded[0], "bold")
    say("\n".join(padded[1:]))


def _print(text: str, style: str, stderr: bool) -> None:
    encoding = getattr(sys.stderr if stderr else sys.stdout, "encoding", None) or "utf-8"
    shown = "\n".join(map(printable, text.split("\n"))).encode(encoding, "backslashreplace").decode(encoding)
    Console(stderr=stderr, soft_wrap=True).print(Text(shown, style))
