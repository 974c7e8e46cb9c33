"""Text for labels. Whatever a name holds, it stays text."""

import re
from collections.abc import Iterable
from html import escape
from textwrap import wrap

WHOLE_NUMBERS = re.compile(r"([0-9]+)")
NUMBERS = re.compile(r"(-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)")
_MAX_TOOLTIP_LINE = 400
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"


def span(texts: Iterable[str], numbers: re.Pattern[str] = WHOLE_NUMBERS) -> str:
    """One text for several that differ in their numbers, such as `layers.{0…79}`."""
    first, *others = rows = [numbers.split(text) for text in dict.fromkeys(texts)]
    if any(row[::2] != first[::2] for row in others):
        return f"{''.join(first)} {_ELLIPSIS}"
    return "".join(
        column[0] if len(set(column)) == 1 else f"{{{min(column, key=float)}{_ELLIPSIS}{max(column, key=float)}}}"
        for column in zip(*rows, strict=True)
    )


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 3]}{_ELLIPSIS}{text[most // 3 - most + 1 :]}"


def wrapped(text: str, width: int) -> list[str]:
    """A few lines at most. A long word, such as a path, loses its middle."""
    return wrap(
        " ".join(shortened(word, width) for word in text.split(" ")), width, max_lines=4, break_on_hyphens=False
    )


def in_label(text: str) -> str:
    """For an HTML-like label, where Graphviz also expands backslash codes and refuses an empty font."""
    return escape(printable(text)).replace("\\", "\\\\") or " "


def as_tooltip(lines: Iterable[str]) -> str:
    """A quoted string. Graphviz expands its backslash codes twice."""
    safe = (escape(shortened(printable(line), _MAX_TOOLTIP_LINE)).replace("\\", "\\" * 4) for line in lines if line)
    return '"' + "&#10;".join(safe) + '"'
