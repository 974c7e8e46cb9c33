"""An even sample of the rows that DATA holds, whatever their format."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple

from ...progress import Tell
from .arrow_files import arrow_rows
from .folders import files_in
from .hub_data import hub_rows
from .json_files import json_rows
from .samples import Item, spread
from .streams import DataFile, suffix_of
from .tables import table_rows

PLAIN = (".txt", ".md", ".rst", ".tex", ".py", ".js", ".ts", ".c", ".h", ".cpp", ".java", ".go", ".rs", ".sh")
TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather")
BUDGET = 256 * 2**20  # bytes of all the files together

_LEAST_ROWS = 512
_ROWS_PER_SAMPLE = 4  # some will be empty
_NO_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?|dataset_dict|state)\.\w+|cache-\w+\.arrow", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


class Row(NamedTuple):
    values: dict[str, object]
    folder: Path | None  # that the files which it names are in. A row from the hub may name none on this machine.


def data_files(folder: Path, suffixes: Sequence[str], tell: Tell) -> list[Path]:
    """Those in the format that most of the folder is in, and of its training split if it has one."""
    present = [path for path in files_in(folder) if not _NO_DATA.fullmatch(path.name)]
    files = [path for path in present if suffix_of(path) in suffixes]
    chosen = [path for path in files if _TRAINING.search(str(path.relative_to(folder)))]
    # A word in the name of one document among many marks no split.
    if not any(suffix_of(path) in TABLES or _TRAINING.fullmatch(part) for path in chosen for part in _words(path)):
        chosen = files
    sizes = Counter[str]()
    for path in chosen:
        sizes[suffix_of(path) if suffix_of(path) in TABLES else PLAIN[0]] += path.stat().st_size
    usual = max(sizes, key=sizes.__getitem__, default=None)
    chosen = [path for path in chosen if suffix_of(path) in (PLAIN if usual in PLAIN else [usual])]
    if 0 < len(chosen) < len(present):
        tell(f"Reading {len(chosen):,} of the {len(present):,} files in {folder}, such as {chosen[0]}.")
    return chosen


def _words(path: Path) -> tuple[str, ...]:
    return (*path.parent.parts, path.name.partition(".txt")[0])


def from_each(paths: Sequence[Path], count: int, read: Callable[[DataFile], Item], tell: Tell) -> list[Item]:
    """What `read` keeps of each file, or of twice as many files as there are samples."""
    chosen, wanted = spread(paths, 2 * count), _rows_for(count)
    files = [DataFile(path, BUDGET // len(chosen), ceil(wanted / len(chosen))) for path in chosen]
    found = list(map(read, files))
    if cut := next((file for file in files if file.is_cut), None):
        tell(
            f"{cut.path} is large, so samples come from its first {cut.budget >> 20} MiB. If it is sorted, shuffle it."
        )
    return found


def rows_of(paths: Sequence[Path], count: int, columns: Sequence[str], tell: Tell) -> list[Row]:
    said: set[str] = set()

    def tell_once(text: str) -> None:
        if not said:  # the files of a folder are alike
            said.add(text)
            tell(text)

    read = partial(_file_rows, columns=columns, tell=tell if len(paths) == 1 else tell_once)
    return [row for rows in from_each(paths, count, read, tell) for row in rows]


def rows_on_hub(name: str, count: int, tell: Tell) -> list[Row]:
    return [_row(each, None) for each in hub_rows(name, _rows_for(count), tell)]


def _file_rows(file: DataFile, columns: Sequence[str], tell: Tell) -> list[Row]:
    found: Sequence[object]
    match suffix_of(file.path):
        case ".csv" | ".tsv":
            found = table_rows(file, columns, tell)
        case ".json" | ".jsonl" | ".ndjson":
            found = json_rows(file)
        case _:
            found = arrow_rows(file)
    return [_row(each, file.path.parent) for each in found]


def _row(value: object, folder: Path | None) -> Row:
    if isinstance(value, list) and all(isinstance(each, str) for each in value) and len(value) == 2:
        value = {"1": value[0], "2": value[1]}
    return Row(value if isinstance(value, dict) else {"text": value}, folder)


def _rows_for(count: int) -> int:
    return max(_LEAST_ROWS, _ROWS_PER_SAMPLE * count)
