"""Writes single files without ever leaving half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from analyzer import QuantplanError

from ..files import PathLike
from .guard import check_writable
from .scratch import scratch_folder


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A scratch path of the same name to write a file at. It becomes `path` only if the block succeeds."""
    check_writable(path)
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise QuantplanError(f"Cannot write {path}: it is not a regular file. Give a file name.")
    with writing(path), scratch_folder(target.parent) as folder:
        yield folder / target.name
        put_in_place(folder / target.name, target)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode("utf-8"))


def put_in_place(staged: Path, target: Path) -> None:
    if target.exists():
        shutil.copymode(target, staged)
    os.replace(staged, target)


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QuantplanError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error
