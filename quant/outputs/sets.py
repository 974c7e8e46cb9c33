"""Several results of one command, and the card that describes them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from analyzer import QuantplanError

from ..files import PathLike
from .declarations import SIZE
from .staging import writing


def outputs_for(pattern: PathLike, sizes: Sequence[object]) -> list[str]:
    """One for each size, or else the only one."""
    pattern, names = os.fspath(pattern), list(map(str, sizes))
    if SIZE in pattern and not sizes:
        raise QuantplanError(f"{SIZE} in {pattern} stands for a size, and none is given. Add --size.")
    if len(sizes) > 1 and SIZE not in pattern:
        raise QuantplanError(f"Each size needs a path of its own. Put {SIZE} in -o, as in 'out/model-{SIZE}.gguf'.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise QuantplanError(f"The size {repeated[0]} is given twice. Give each once.")
    return [pattern.replace(SIZE, name) for name in names] or [pattern]


@contextmanager
def folders_for(pattern: PathLike, outputs: Sequence[str], card: PathLike | None) -> Iterator[None]:
    """Makes the folders that gather several sizes, or a result and its card. They go again if nothing comes of it."""
    files = [*outputs, card] if card else outputs if SIZE in os.fspath(pattern) else []
    folders = (folder for file in files for folder in reversed(Path(os.path.realpath(file)).parents))
    made = []
    try:
        for folder in folders:
            if not folder.exists():
                with writing(folder):
                    folder.mkdir(exist_ok=True)
                made.append(folder)
        yield
    finally:
        for folder in reversed(made):
            with suppress(OSError):  # it holds something
                folder.rmdir()
