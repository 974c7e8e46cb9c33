"""Entries that take nothing, or more than they seem to."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice

from analyzer import Facts
from analyzer.errors import suggest

from ...plans.name_patterns import named
from ..replay import Entry, Finding, Replay
from .layers import is_fragile

_MOST_SUGGESTIONS = 20  # each one compares an entry with every name


def judge_entries(found: Replay, facts: Facts) -> Iterator[Finding]:
    meant: dict[Hashable, set[str]] = defaultdict(set)
    for entry in found.entries:
        meant[entry.effect].update(entry.seems)
    children = _children(found)
    idle = [entry for entry in found.entries if not entry.takes]
    for index, entry in enumerate(idle):
        fix = _respelled(entry, found) if index < _MOST_SUGGESTIONS else "Correct or remove it."
        yield _finding("no-match", entry, found, "matches nothing.", fix, [])
    for entry in found.entries:
        if entry.takes and not any(found.parts[name].layer or name in found.reachable for name in entry.takes):
            yield from _parent(entry, found, [child for name in entry.takes for child in children[name]])
        elif entry.takes != entry.seems:
            yield from _overreach(entry, found, facts, meant[entry.effect])


def _children(found: Replay) -> dict[str, list[str]]:
    children = defaultdict(list)
    for name in filter(found.reachable.__contains__, found.parts):
        for dot in re.finditer(r"\.", name):
            children[name[: dot.start()]].append(name)
    return children


def _respelled(entry: Entry, found: Replay) -> str:
    word = re.sub(r"^re:|\\|\.\*|[*^$]", "", entry.text).strip(".")
    names = [name for name, part in found.parts.items() if part.layer or name in found.reachable]
    prefix = entry.syntax.regex_prefix
    if ends := [name for name in names if name.endswith(f".{word}")]:
        if prefix is None or len(ends) == 1:
            return f"Write the full name: {named(ends)}."
        end = "$" * (not entry.syntax.ending)
        return rf"Names are matched from their start. Write '{prefix}.*\.{re.escape(word)}{end}'."
    if prefix and re.search(r"[*$|\\]", entry.text) and not entry.text.startswith(prefix):
        return f"Correct or remove it. A regular expression starts with `{prefix}`."
    depth = word.count(".") + 1
    endings = dict.fromkeys(".".join(name.split(".")[-depth:]) for name in names)
    return f"Correct or remove it.{suggest(word[:200], endings)}"


def _parent(entry: Entry, found: Replay, children: list[str]) -> Iterator[Finding]:
    skips = entry.effect is None
    if missed := [name for name in children if (name in found.schemes) == skips or entry.effect == "unsigned"]:
        fix = f"Name each layer: {named(missed)}."
        if entry.syntax.regex_prefix is not None:
            parents = "|".join(dict.fromkeys(re.escape(name) for name in islice(entry.takes, 2)))
            if entry.text.startswith("re:") and len(entry.takes) > 1:
                parents = entry.text[3:].removesuffix("$")
            if "|" not in parents:
                fix = rf"Write '{entry.syntax.regex_prefix}{parents}\..*'."
        outcome = "would be quantized" if skips else "it does not reach"
        message = f"names a parent, which does not cover its children. Inside it are layers that {outcome}: "
        yield _finding("parent", entry, found, f"{message}{named(missed)}.", fix, missed)


def _overreach(entry: Entry, found: Replay, facts: Facts, meant: set[str]) -> Iterator[Finding]:
    """It does no harm where another entry asks for the same, or where it spares a layer that ought to be spared."""
    extra = [name for name in entry.takes if name not in meant and name in found.reachable]
    if entry.effect is None:
        extra = [name for name in extra if name not in found.spared and not is_fragile(found.parts[name].layer, facts)]
    else:
        extra = [name for name in extra if name in found.schemes]
    if extra:
        outcome = "leaves in float" if entry.effect is None else "quantizes"
        yield _finding("overreach", entry, found, f"also {outcome} {named(extra)}.", _tightened(entry, found), extra)


def _tightened(entry: Entry, found: Replay) -> str:
    """A spelling that has been tried, and takes just the layers that this one seems to."""
    text, wanted = entry.text, found.reachable.intersection(entry.seems)
    if not any(found.parts[name].layer for name in entry.seems) and not wanted:
        return "It matches no whole name. Remove it, or spell out the name if that layer is meant."
    attempts = [
        f"{text}$",
        re.sub(r"(?<=[\d)\]])\.\*", r"\\..*", text),
        re.sub(r"(?<=[\d\]])\*", ".*", text),
        re.sub(r"\.\*(?=\w)", r".*\\.", text).removesuffix("$") + "$",
        rf".*\.{re.escape(text)}$",
        text.rstrip("."),
    ]
    for attempt in attempts:
        takes, _ = found.resolve(attempt, entry.syntax)
        if takes and found.reachable.intersection(takes) == wanted:
            return f"Write '{attempt}'."
    return f"Spell out the names that are meant: {named(name for name in entry.seems if found.parts[name].layer)}."


def _finding(kind: str, entry: Entry, found: Replay, message: str, fix: str, names: list[str]) -> Finding:
    return Finding(kind, found.document.place(entry.at), f"'{entry.text}' {message}", fix, tuple(names))
