"""Shares out a result's tensors among files of a limited size."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def in_parts(items: Iterable[Item], size_of: Callable[[Item], int], room: int) -> list[list[Item]]:
    """In their order. An item that is larger than `room` has a part of its own."""
    parts: list[list[Item]] = [[]]
    filled = 0
    for item in items:
        size = size_of(item)
        if parts[-1] and filled + size > room:
            parts.append([])
            filled = 0
        parts[-1].append(item)
        filled += size
    return parts
