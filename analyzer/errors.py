"""The one exception that means "bad input", and helpers for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class QuantplanError(ValueError):
    """Something the user can put right. The message names the cause and the cure."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing if there are none."""
    names = list(known)
    nearest = get_close_matches(word, names, n=3) or get_close_matches(word, names, n=3, cutoff=0)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def listed(names: Iterable[str], most: int = 8) -> str:
    items = list(dict.fromkeys(names))
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def brief(error: BaseException) -> str:
    """Another library's exception in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # TorchScript prints its own traceback first, and the cause last.
    line = lines[-1 if "TorchScript interpreter" in lines[0] else 0] if lines else ""
    if line.endswith(":"):  # it only announces the cause
        line = " ".join(lines[:2])
    return f"{type(error).__name__}: {line[:300].rstrip('.')}"
