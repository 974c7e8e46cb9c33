"""The files in a folder of data."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path


def files_in(folder: Path, suffixes: Collection[str] | None = None) -> Iterator[Path]:
    """In a fixed order, through every subfolder, and without hidden files."""
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (place := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(place)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        yield from (path for path in paths if (suffixes is None or path.suffix.lower() in suffixes) and path.is_file())
