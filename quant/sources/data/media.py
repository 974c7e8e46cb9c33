"""Files of images and sounds: in a folder, in a table's cells, or named there."""

import base64
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from analyzer import QuantplanError
from analyzer.errors import brief

from ...progress import Tell
from .rows import Row
from .samples import Item, spread

_ON_THE_HUB = "hf://datasets/"
_LABEL = re.compile("label|mask|annotation|target|seg", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Media:
    name: str
    open: Callable[[], BinaryIO]

    @classmethod
    def at(cls, path: Path) -> "Media":
        return cls(str(path), lambda: path.open("rb"))


def media_in(value: object, row: Row) -> Media | None:
    """From bytes, a path, a data: URL, or {"bytes": ..., "path": ...} as `datasets` has them."""
    if isinstance(value, dict):
        return media_in(value.get("bytes") or value.get("path") or value.get("url"), row)
    if isinstance(value, bytes):
        return Media("a cell of the data", lambda: io.BytesIO(value))
    if not (isinstance(value, str) and value):
        return None
    if value.startswith("data:"):
        return Media("a data: URL", lambda: io.BytesIO(base64.b64decode(value.partition(",")[2])))
    if row.folder is None and value.startswith(_ON_THE_HUB):
        from huggingface_hub import HfFileSystem

        return Media(value, lambda: io.BytesIO(HfFileSystem().read_bytes(value)))
    if row.folder is None or "://" in value.removeprefix("file://"):
        raise QuantplanError(
            f"The data names {value:.100}, and quantplan fetches nothing. Download it, and give its path."
        )
    path = Path(value.removeprefix("file://"))
    return Media.at(path if path.is_file() and not (row.folder / path).is_file() else row.folder / path)


def media_column(row: Row, suffixes: Collection[str]) -> str | None:
    """Of those that hold or name such files, the first that is not named like a label."""
    firsts = {key: value[0] if isinstance(value, list) and value else value for key, value in row.values.items()}
    columns = [key for key, value in firsts.items() if _is_file(value, suffixes)]
    return min(columns, key=lambda key: bool(_LABEL.search(key)), default=None)


def media_of(row: Row, column: str | None) -> list[Media]:
    value = row.values.get(column) if column else None
    return [media for item in (value if isinstance(value, list) else [value]) if (media := media_in(item, row))]


def _is_file(value: object, suffixes: Collection[str]) -> bool:
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        name = value.get("path")
        return _is_file(name, suffixes) if name and Path(str(name)).suffix else bool(value.get("bytes"))
    if isinstance(value, str):
        return value.startswith("data:") or ("\n" not in value and value.lower().endswith(tuple(suffixes)))
    return isinstance(value, bytes)


def opened(
    files: Sequence[Media], count: int, read: Callable[[Media], Item], faults: tuple[type[Exception], ...], tell: Tell
) -> Iterator[Item]:
    """Up to `count` of the files, taken evenly. The others stand in for those that fail with one of `faults`."""
    found, broken = 0, []
    for file in dict.fromkeys([*spread(files, count), *files]):
        try:
            item = read(file)
        except faults as error:
            broken.append(f"{file.name} ({brief(error)})")
            continue
        yield item
        found += 1
        if found == count:
            break
    if not found:
        raise QuantplanError(f"None of the {len(files):,} files can be read, such as {broken[0]}. Check them.")
    if broken:
        tell(f"Passed over {len(broken):,} of the files, such as {broken[0]}.")
