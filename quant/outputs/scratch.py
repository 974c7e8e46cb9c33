"""Folders for work in progress. Each is locked while its run lives, so that one of a dead run is known as such."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK = "quantplan.lock"
_MARK = "quantplan.scratch"  # made once the lock is held. No folder without it is ever swept.
_ENDINGS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]

_live: set[Path] = set()


class Busy(Exception):
    """Another run has the folder."""


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder: a hidden one in `parent`, or else a temporary one. Those that killed runs left there go."""
    sweep(parent)
    with owned(Path(tempfile.mkdtemp(prefix=_prefix(parent), dir=parent))) as folder:
        yield folder


def sweep(parent: Path | None = None) -> None:
    for mark in Path(parent or tempfile.gettempdir()).glob(f"{_prefix(parent)}*/{_MARK}"):
        remove_if_dead(mark.parent)


def _prefix(parent: Path | None) -> str:
    return ".quantplan-" if parent else "quantplan-"


def is_free_for_scratch(folder: Path) -> bool:
    """Whether the name is unused, or that of a run's folder."""
    if not os.path.lexists(folder):
        return True
    return (
        not folder.is_symlink()
        and folder.is_dir()
        and (os.path.isfile(folder / _MARK) or set(os.listdir(folder)) <= {_LOCK})
    )


def remove_if_dead(folder: Path) -> None:
    if os.path.isfile(folder / _MARK) and not folder.is_symlink() and os.access(folder, os.W_OK):
        try:
            with FileLock(folder / _LOCK, timeout=0):
                shutil.rmtree(folder, ignore_errors=True)
        except OSError:  # its run is alive, or has just ended
            return


@contextmanager
def owned(folder: Path, outlives: tuple[type[BaseException], ...] = ()) -> Iterator[Path]:
    """The folder, with whatever a dead run left in it. It goes at the end, unless one of `outlives` ends the run."""
    with ExitStack() as stack:
        for number in _ENDINGS:
            if signal.getsignal(number) is signal.SIG_DFL:  # by default it would skip every clean-up
                stack.enter_context(_handling(number, _clear_and_die))
        folder.mkdir(mode=0o700, exist_ok=True)
        try:
            stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout as error:
            raise Busy from error
        _live.add(folder)
        stays = False
        try:
            (folder / _MARK).touch()
            yield folder
        except outlives:
            stays = True
            raise
        finally:
            if not stays:
                shutil.rmtree(folder, ignore_errors=True)
            _live.discard(folder)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP wait until the block has ended."""
    waiting: list[int] = []
    try:
        with ExitStack() as stack:
            for number in (signal.SIGINT, *_ENDINGS):
                stack.enter_context(_handling(number, lambda number, _: waiting.append(number)))
            yield
    finally:
        for each in waiting:
            signal.raise_signal(each)


@contextmanager
def _handling(number: signal.Signals, handler: Callable[[int, object], None]) -> Iterator[None]:
    # Python lets only the main thread set a handler, and cannot put back one that C code has set.
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(number) is None:
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def _clear_and_die(number: int, _: object) -> None:
    for folder in list(_live):
        shutil.rmtree(folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process ignores the signal


if hasattr(os, "register_at_fork"):  # a DataLoader's workers are ended by SIGTERM, and own none of the folders
    os.register_at_fork(after_in_child=_live.clear)
