"""How far a long phase has come, on standard error: a bar on a terminal, and plain lines in a log."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import TypeVar

from rich import progress as bars
from rich.console import Console

Item = TypeVar("Item")
Tell = Callable[[str], None]  # hears what was chosen, and why

FIRST_LINE_SECONDS = 5.0  # a shorter phase prints nothing in a log
LINE_SECONDS = 30.0

_SHOWING: ContextVar[bool] = ContextVar("showing", default=False)


def silent(remark: str) -> None:
    """The `Tell` of a caller who wants no remarks."""


class Progress:
    """Only the outermost phase is shown, and only by the first rank."""

    def __init__(self, description: str, total: float | None) -> None:
        self._description, self._total, self._done = description, total, 0.0
        self._console = Console(stderr=True)
        self._exit = ExitStack()
        self._bar: bars.Progress | None = None
        self._is_shown = not _SHOWING.get() and os.environ.get("RANK", "0") == "0"
        self._start = time.monotonic()
        self._next_line = self._start + FIRST_LINE_SECONDS

    def __enter__(self) -> "Progress":
        if self._is_shown:
            _SHOWING.set(True)
            self._exit.callback(_SHOWING.set, False)
        if self._is_shown and (self._console.is_terminal or self._console.is_jupyter):
            columns = (
                bars.TextColumn("{task.description}", markup=False),
                bars.BarColumn(),
                bars.TextColumn("{task.fields[state]}"),
            )
            self._bar = bars.Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
            self._task = self._exit.enter_context(self._bar).add_task(self._description, total=self._total, state="")
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def advance(self, amount: float = 1) -> None:
        self.reach(self._done + amount)

    def reach(self, done: float) -> None:
        self._done = min(done, self._total or done)
        if self._bar:
            self._bar.update(self._task, completed=self._done, state=self._state())
        elif self._is_shown and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + LINE_SECONDS
            self._console.out(f"{self._description}: {self._state()}", highlight=False)

    def _state(self) -> str:
        spent = time.monotonic() - self._start
        share = self._done / self._total if self._total else 0
        if share < 0.01:
            return f"{duration(spent)} so far"
        return f"{share:.0%}, about {duration(spent * (1 - share) / share)} left"


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    with Progress(description, total) as progress:
        for item in items:
            yield item
            progress.advance()


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
