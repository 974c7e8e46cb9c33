"""Folds names that differ only in their block numbers."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import groupby

from analyzer.errors import listed


def fold(alike: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """Label -> names, such as `h.{0-11}.mlp`. Names fold only if they map to equal values."""
    groups: dict[Hashable, list[str]] = {}
    for name, key in alike.items():
        groups.setdefault((tuple("#" if _is_number(part) else part for part in name.split(".")), key), []).append(name)
    position = {name: index for index, name in enumerate(alike)}
    rows = [row for names in groups.values() for row in _exact(names)]
    return dict(sorted(rows, key=lambda row: position[row[1][0]]))


def named(names: Iterable[str], most: int = 6) -> str:
    """Many layers in few words."""
    return listed(fold(dict.fromkeys(names)), most)


def _is_number(part: str) -> bool:
    return part.isascii() and part.isdecimal() and (part == "0" or not part.startswith("0"))


def _exact(names: list[str]) -> list[tuple[str, list[str]]]:
    """Folds one position at a time, so that a label never covers a name that is not there."""
    rows = {tuple(name.split(".")): [name] for name in names}
    for position, part in reversed(list(enumerate(names[0].split(".")))):
        if _is_number(part):
            merged: dict[tuple[tuple[str, ...], tuple[str, ...]], list[tuple[str, ...]]] = {}
            for parts in rows:
                merged.setdefault((parts[:position], parts[position + 1 :]), []).append(parts)
            rows = {
                (*head, _runs(int(parts[position]) for parts in members), *tail): [
                    name for parts in members for name in rows[parts]
                ]
                for (head, tail), members in merged.items()
            }
    return [(".".join(parts), members) for parts, members in rows.items()]


def _runs(numbers: Iterable[int]) -> str:
    ordered = sorted(numbers)
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(ordered) > 1 else text
