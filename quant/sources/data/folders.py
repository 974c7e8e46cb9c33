"""The files in a folder of data."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from analyzer import QuantplanError
from analyzer.errors import brief

from ...progress import Tell
from .samples import Item, spread


def files_in(folder: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """In a fixed order, through every subfolder, and without hidden files."""
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (place := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(place)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in suffixes and path.is_file())


def opened(
    paths: Sequence[Path],
    count: int,
    open_file: Callable[[Path], Item],
    faults: tuple[type[Exception], ...],
    tell: Tell,
) -> Iterator[Item]:
    """Up to `count` of the files, taken evenly. The others stand in for those that fail with one of `faults`."""
    found, broken = 0, []
    for path in dict.fromkeys([*spread(paths, count), *paths]):
        try:
            item = open_file(path)
        except faults as error:
            broken.append(f"{path} ({brief(error)})")
            continue
        yield item
        found += 1
        if found == count:
            break
    if not found:
        raise QuantplanError(f"None of the {len(paths):,} files can be read, such as {broken[0]}. Check them.")
    if broken:
        tell(f"Passed over {len(broken):,} of the files, such as {broken[0]}.")
