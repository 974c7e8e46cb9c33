"""The folder that keeps scores and a model's own text between runs. It never holds weights or the user's data."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ..files import PathLike

MAX_BYTES = 2**28

_OURS = re.compile(r"[0-9a-f]{32}\.jsonl|text-[0-9a-f]{32}\.safetensors")  # the folder may be the user's own


def cache_folder(cache: PathLike | bool = True) -> Path | None:
    if cache is True:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "quantplan")
    return Path(cache) if cache else None


def trim(folder: Path) -> None:
    """Removes our oldest files until the rest are within the bound."""
    files = []
    for path in filter(lambda path: _OURS.fullmatch(path.name), folder.glob("*")):
        with suppress(FileNotFoundError):  # another run is trimming too
            files.append((path.stat().st_mtime, path.stat().st_size, path))
    held = 0
    for _, size, path in sorted(files, reverse=True):
        held += size
        if held > MAX_BYTES and os.access(folder, os.W_OK):
            path.unlink(missing_ok=True)
