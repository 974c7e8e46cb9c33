"""Name matchers. Each also has a reading that respects whole names and numbers, which is what a person sees in it."""

import math
import re
import time
from collections.abc import Callable, Iterable
from fnmatch import translate
from typing import NamedTuple

import regex

from analyzer import QuantplanError

MAX_SECONDS = 2.0  # of CPU time, for one pattern on up to 10,000 names
MAX_REPEATS = 10_000  # the product of a pattern's counts, such as {3}, which `regex` unrolls

_OUTSIDE_NUMBER = r"(?!(?<=\d)\d)"
_NAME_ENDS = r"(?:(?![^.])|(?<=[._]))"
# `.*proj` plainly means any such ending, but `.*v_proj` reads as a whole name.
_NAME_STARTS = r"(?:(?<![^.])|(?=[._])|(?![^.]*_))"
_TOKEN = re.compile(
    r"\\.\*?|(?P<glob>\w\*)|\[\^?\]?(?:\\.|[^\]])*\]|(?P<wildcard>\.[*+][?+]?)|(?P<dot>\.(?![?{]))", re.DOTALL
)


class Matcher(NamedTuple):
    """Regular expressions, matched from the start of a name. With none, the entry is an exact name."""

    takes: str | None = None
    seems: str | None = None
    by_class: bool = False


class Syntax(NamedTuple):
    """How the entries of one list are read."""

    matcher: Callable[[str], Matcher]
    regex_prefix: str | None = None  # how an entry spells a regular expression, if it can
    ending: str = ""  # what is put after a name before it is matched


EXACT = Syntax(lambda text: Matcher())


def from_start(pattern: str) -> Matcher:
    """As `re.match`, which leaves the end open."""
    return Matcher(pattern, _then(tamed(pattern), _NAME_ENDS))


def in_full(pattern: str) -> Matcher:
    return Matcher(_then(pattern, r"\Z"), _then(tamed(pattern), r"\Z"))


def glob(pattern: str) -> Matcher:
    pieces = (re.sub(r"^\(\?s:|\)\\[Zz]$", "", translate(piece)) for piece in pattern.split("*"))
    return in_full(".*".join(pieces))


def tamed(pattern: str) -> str:
    """The pattern, with wildcards that cut no number, and no name in front of a literal ending."""
    last = max((token.start() for token in _TOKEN.finditer(pattern) if token["wildcard"]), default=-1)

    def tame(token: re.Match[str]) -> str:
        if token["glob"]:  # `1*` is written for "1, and then anything"
            return f"{token[0][0]}{_OUTSIDE_NUMBER}.*"
        if token["wildcard"]:
            return _OUTSIDE_NUMBER + token[0] + _OUTSIDE_NUMBER + _NAME_STARTS * (token.start() == last)
        return _OUTSIDE_NUMBER * bool(token["dot"]) + token[0]

    return _TOKEN.sub(tame, pattern)


def _then(pattern: str, ending: str) -> str:
    flags = re.match(r"(?:\(\?[aimsu]+\))*", pattern)
    split = flags.end() if flags else 0
    return f"{pattern[:split]}(?:{pattern[split:]}){ending}"


def _literal_start(pattern: str) -> str:
    """Text that every match begins with. A large model has 50,000 experts' layers, and this rules most out."""
    literal = re.match(r"(?:\w|\\\.)*(?![*?{])", pattern)
    has_choices = "|" in re.sub(r"(?<![\\\[])\([\w|]*\)", "", pattern) or "(?" in pattern
    return literal[0].replace("\\", "") if literal and not has_choices else ""


def matching(pattern: str, names: Iterable[str], ending: str = "") -> list[str]:
    if math.prod(int(count) or 1 for count in re.findall(r"\{0*(\d{1,9})", pattern)) > MAX_REPEATS:
        raise QuantplanError(f"repeats past the limit of {MAX_REPEATS} times. Use `*` or `+`.")
    start = _literal_start(pattern)
    names = [name for name in names if (name + ending).startswith(start)]
    deadline = time.process_time() + MAX_SECONDS * max(1, len(names) / 10_000)
    try:
        re.compile(pattern)  # the toolkits use `re`, but only `regex` can be stopped
        match = regex.compile(pattern).match
        return [name for name in names if match(name + ending, timeout=max(deadline - time.process_time(), 0))]
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        problem = getattr(error, "msg", "too large")
        raise QuantplanError(f"is not a regular expression ({problem}). Write `.*` for any text.") from None
    except TimeoutError:
        raise QuantplanError(f"runs past the limit of {MAX_SECONDS:g} s. Drop nested repeats.") from None
