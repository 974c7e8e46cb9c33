"""The progress bar of calibration and tuning."""

import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

_active: list[Progress] = []


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """The items, with a bar on standard error if someone is watching it. Only the outermost loop gets one."""
    console = Console(stderr=True)
    if _active or not (console.is_terminal or console.is_jupyter) or os.environ.get("RANK", "0") != "0":
        yield from items
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        _active.append(bar)
        try:
            yield from bar.track(items, total=total, description=description)
        finally:
            _active.remove(bar)
