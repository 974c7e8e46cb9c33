"""The one exception that means "bad input", and helpers for its messages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# On a CPU, and in ONNX Runtime, only the text tells.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|Failed to allocate|bad.alloc")


class QuantplanError(ValueError):
    """Something the user can put right. The message names the cause and the cure."""


class OutOfMemory(QuantplanError):
    """The machine or its accelerator has run out of memory."""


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


def raise_if_out_of_memory(error: BaseException) -> None:
    """For code that forgives or explains errors: a lack of memory is none of those, whatever it was wrapped in."""
    if isinstance(error, OutOfMemory):
        raise error
    if isinstance(error, MemoryError) or (not isinstance(error, QuantplanError) and _NO_MEMORY.search(str(error))):
        raise OutOfMemory(
            f"There is not enough memory ({brief(error)}). Use shorter samples (--length), smaller batches, "
            "or a device with more memory (--device)."
        ) from error
    if error.__cause__:
        raise_if_out_of_memory(error.__cause__)


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)
        raise
