"""The text in CSV, TSV and JSON Lines files. A record is one text, or a pair such as a question and its passage."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import regex

from analyzer import QuantplanError

from ...progress import Tell
from .chats import chat_in
from .columns import TEXT_NAMES, named_columns, text_columns
from .samples import spread

if TYPE_CHECKING:
    import pyarrow

Record = tuple[str, ...]

_SEPARATORS = "\t;|,"  # where a header has several, the first wins
_NO_SEPARATOR = "\x1f"
_BLANK_ROWS = re.compile(r'(?:"?sep=."?\n|[\t;|, ]*\n)*')  # with Excel's hint
_LINE = re.compile(".+")
_MAX_TITLE_LINES = 10
_CHARACTERS_TO_SNIFF = 2000  # csv.Sniffer takes quadratic time
_ROWS_TO_JUDGE = 200
_MAX_ROW_BYTES = 4 * 2**20
_MAX_DEPTH = 8  # of nested JSON


class Records(list[Record]):
    """With the names of the columns that they were taken from."""

    def __init__(self, rows: Iterable[Sequence[str]], columns: Sequence[str]) -> None:
        records = (tuple(cell for cell in row if any(map(str.isalpha, cell))) for row in rows)
        super().__init__(record for record in records if record)
        self.columns = list(columns)


def table_records(text: str, path: Path, count: int, columns: Sequence[str], tell: Tell) -> Records:
    """Up to `count` records, evenly spaced. The rest never become Python strings, which take far more memory."""
    from pyarrow import compute

    text = _from_header(text, TEXT_NAMES.union(map(str.lower, columns)))
    if not (header := re.match(r"\n*(.+)\n", text)):
        return Records([], [])
    separator = _separator(header[1], "\t" if path.suffix.lower() == ".tsv" else ",")
    table = _parsed(text, path, separator, tell)
    names, body = [column[0].as_py().strip() for column in table.columns], table.slice(1)
    if not body.num_rows:
        return Records([], [])
    if TEXT_NAMES.isdisjoint(map(str.lower, names)) and all(map(str.isdecimal, columns)):
        tell(f"The first row of {path} was taken as its header: {names!s:.100}.")
    judged = _columns_at(body, spread(range(body.num_rows), _ROWS_TO_JUDGE))
    taken = named_columns(names, columns) if columns else text_columns(names, judged)
    has_text = reduce(compute.or_, (compute.match_substring_regex(body[index], r"\pL") for index in taken))
    rows = spread(has_text.to_numpy().nonzero()[0], count)
    return Records(zip(*_columns_at(body.select(taken), rows), strict=True), [names[index] for index in taken])


def _from_header(text: str, known_names: set[str]) -> str:
    """Empties the lines above the header, so that the others keep their numbers."""
    start = _BLANK_ROWS.match(text).end()  # type: ignore[union-attr]  # it may match nothing
    for line in islice(_LINE.finditer(text, start), _MAX_TITLE_LINES):
        cells = [name for cell in re.split(f"[{_SEPARATORS}]", line[0]) if (name := cell.strip('" ').lower())]
        # A title looks like a table of one column, so only a known name proves that the header comes below it.
        is_header = not known_names.isdisjoint(cell for cell in cells if not cell.isdecimal())
        if is_header and len(cells) > 1:
            start = line.start()
        if is_header or len(cells) > 1:
            break
    return "\n" * text.count("\n", 0, start) + text[start:] if start else text


def _columns_at(table: "pyarrow.Table", rows: Sequence[int]) -> list[list[str]]:
    # Table.take would first copy each column whole.
    return [[column[row].as_py().strip() for row in rows] for column in table.columns]


def _separator(header: str, usual: str) -> str:
    """Only the header is sniffed, since sentences are full of commas and quotes."""
    if header.strip().lower() in TEXT_NAMES:
        return _NO_SEPARATOR
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(header[:_CHARACTERS_TO_SNIFF], "\t" if "\t" in header else _SEPARATORS).delimiter
    except csv.Error:  # it has one cell
        return usual


def _parsed(text: str, path: Path, separator: str, tell: Tell) -> "pyarrow.Table":
    """Every cell as a string, the header's too."""
    import pyarrow.csv

    if line := _line_of_stray_quote(text, separator):
        if separator not in ("\t", _NO_SEPARATOR) and path.suffix.lower() != ".tsv":
            raise QuantplanError(f'{path}, line {line}: stray quote. Close the cell, and write "" for a quote in it.')
        tell(f"{path} has a stray quote on line {line}, so all of its quotes were read as text.")
    reading = pyarrow.csv.ReadOptions(autogenerate_column_names=True, block_size=_MAX_ROW_BYTES, use_threads=False)
    parsing = pyarrow.csv.ParseOptions(delimiter=separator, quote_char=False if line else '"', newlines_in_values=True)
    parsing.invalid_row_handler = lambda row: "error" if row.text.replace(separator, "").strip() else "skip"
    converting = pyarrow.csv.ConvertOptions(default_column_type=pyarrow.string())
    try:
        return pyarrow.csv.read_csv(pyarrow.BufferReader(text.encode()), reading, parsing, converting)
    except pyarrow.ArrowInvalid as error:
        if str(error).startswith("straddling"):
            raise QuantplanError(f"{path} has a row of over 4 MiB. Shorten it, or use .jsonl.") from error
        cause = str(error).removeprefix("CSV parse error: ").splitlines()[0]
        raise QuantplanError(
            f"Cannot read {path} as a table ({cause}). "
            f"Put the header first, and quote cells that hold {separator!r}. For plain lines, use .txt."
        ) from error


def _line_of_stray_quote(text: str, separator: str) -> int | None:
    """pyarrow has no strict mode: after a quote that is never closed, it would join rows without a word."""
    quoted_cell = rf'(?<![^\n{separator}])"(?:[^"]++|"")*+(?P<end>" *(?![^\n{separator}]))?'
    stray = next((cell for cell in regex.finditer(quoted_cell, text) if not cell["end"]), None)
    return text.count("\n", 0, stray.start()) + 1 if stray else None


def json_records(text: str, name: object, columns: Sequence[str] = ()) -> Records:
    """Nested keys are columns too, with names such as translation.en."""
    objects = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            item = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise QuantplanError(f"{name}, line {number}: not valid JSON. Write one object per line.") from error
        if item:
            objects.append(_cells(item if isinstance(item, dict) else {"text": item}))
    judged = objects[:: len(objects) // _ROWS_TO_JUDGE + 1]
    keys = list(dict.fromkeys(key for item in judged for key in item))
    if not keys:
        return Records([], [])
    cells = [[item.get(key, "") for item in judged] for key in keys]
    names = [keys[index] for index in (named_columns(keys, columns) if columns else text_columns(keys, cells))]
    return Records([[item.get(key, "") for key in names] for item in objects], names)


def _cells(value: object, path: tuple[str, ...] = ()) -> dict[str, str]:
    """The texts in a JSON value, by their paths of keys. Those of a list's items are joined."""
    if isinstance(value, str):
        return {".".join(path): value.strip()}
    if isinstance(value, list) and (chat := chat_in(value)):
        return {".".join(path): chat}
    if len(path) >= _MAX_DEPTH:
        return {}
    if isinstance(value, dict):
        parts = [(item, (*path, key)) for key, item in value.items()]
    else:
        parts = [(item, path) for item in value] if isinstance(value, list) else []
    cells: dict[str, str] = {}
    for item, place in parts:
        for key, text in _cells(item, place).items():
            cells[key] = f"{cells[key]}\n{text}" if key in cells else text
    return cells
