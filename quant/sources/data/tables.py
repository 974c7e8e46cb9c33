"""The text in CSV, TSV and JSON Lines files. A record is one text, or a pair such as a question and its passage."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from statistics import fmean, mode

from analyzer import QuantplanError

from .chats import chat_in
from .columns import TEXT_NAMES, count_words, named_columns, text_columns

Record = tuple[str, ...]
Row = list[str]

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"
_ROWS_TO_SNIFF = 200
_ROWS_TO_TELL_A_HEADER = 8
_MAX_DEPTH = 8  # of nested JSON


class Records(list[Record]):
    """With the names of the columns that they were taken from."""

    def __init__(self, rows: Sequence[Row], taken: Sequence[int], names: Sequence[str]) -> None:
        records = (tuple(row[index] for index in taken if any(map(str.isalpha, row[index]))) for row in rows)
        super().__init__(record for record in records if record)
        self.columns = [names[index] for index in taken]


def table_records(text: str, usual_separator: str, columns: Sequence[str] = ()) -> Records:
    text = re.sub(r'\A"?sep=."?\n', "", text)  # Excel's hint
    with _any_cell_size(text):
        separator = _separator(text, usual_separator)
        rows = _rows(text, separator)
    if not rows:
        return Records([], [], [])
    rows = _evened(_past_title(rows), separator)
    first, cells = rows[0], list(zip(*(rows[1:] or rows), strict=True))
    taken = named_columns(first, columns) if columns else text_columns(first, cells)
    has_header = any(not name.isdecimal() for name in columns) or _is_header(rows, taken[0])
    if not has_header:
        return Records(rows, taken, [str(index + 1) for index in range(len(first))])
    # A header may have a second row, of units or of groups.
    has_units = _lacks_numbers(rows[1:]) and count_words(rows[1][taken[0]]) <= 1
    return Records(rows[2:] if has_units else rows[1:], taken, first)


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
    judged = objects[:: len(objects) // _ROWS_TO_SNIFF + 1]
    keys = list(dict.fromkeys(key for item in judged for key in item))
    if not keys:
        return Records([], [], [])
    cells = [[item.get(key, "") for item in judged] for key in keys]
    names = [keys[index] for index in (named_columns(keys, columns) if columns else text_columns(keys, cells))]
    return Records([[item.get(key, "") for key in names] for item in objects], range(len(names)), names)


def _cells(value: object, path: tuple[str, ...] = ()) -> dict[str, str]:
    """The texts in a JSON value, by their paths of keys. Those of a list's items are joined."""
    if isinstance(value, str):
        return {".".join(path): value.strip()}
    if isinstance(value, list) and (chat := chat_in(value)):
        return {".".join(path): chat}
    if isinstance(value, dict):
        parts = [(item, (*path, key)) for key, item in value.items()]
    else:
        parts = [(item, path) for item in value] if isinstance(value, list) else []
    cells: dict[str, str] = {}
    for item, place in parts if len(path) < _MAX_DEPTH else ():
        for key, text in _cells(item, place).items():
            cells[key] = f"{cells[key]}\n{text}" if key in cells else text
    return cells


@contextmanager
def _any_cell_size(text: str) -> Iterator[None]:
    before = csv.field_size_limit(len(text) + 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _separator(text: str, usual: str) -> str:
    fits = {each: _fit(_rows(text, each, _ROWS_TO_SNIFF), each == "," != usual) for each in (usual, *_SEPARATORS)}
    best = max(fits, key=fits.__getitem__)
    return best if fits[best] else _NO_SEPARATOR


def _rows(text: str, separator: str, most: int | None = None) -> list[Row]:
    try:
        reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True)
        rows = list(islice(reader, most))
    except csv.Error:  # quotes that are part of the text, as in most TSV files
        rows = [line.split(separator) for line in islice(io.StringIO(text), most)]
    return [cells for row in rows if any(cells := [cell.strip() for cell in row])]


def _fit(rows: list[Row], is_doubtful: bool) -> float:
    """The share of rows that have the usual number of cells, if that is most of them and they have several."""
    if not rows:
        return 0.0
    width, count = Counter(map(len, rows)).most_common(1)[0]
    if width == 1 or count <= len(rows) / 2 or len(rows[0]) > width:
        return 0.0
    # Sentences have commas too. Under a first row of one cell, or in a TSV file, it takes a header or numbers to tell.
    is_alone = len(rows[0]) == 1
    if is_alone and rows[0][0].lower() in TEXT_NAMES:
        return 0.0
    if (is_alone or is_doubtful) and not _has_header_or_numbers(_past_title(rows)):
        return 0.0
    return count / len(rows)


def _has_header_or_numbers(rows: list[Row]) -> bool:
    return any(_is_header(rows, column) or _is_number(cell) for column, cell in enumerate(rows[0]))


def _past_title(rows: list[Row]) -> list[Row]:
    filled = [sum(map(bool, row)) for row in rows]
    if mode(filled) == 1:
        return rows
    return rows[next(index for index, count in enumerate(filled) if count > 1) :]


def _evened(rows: list[Row], separator: str) -> list[Row]:
    """All as wide as most. A row with more cells had the separator in its text, unquoted."""
    width = mode(map(len, rows))
    regular = [row for row in rows if len(row) == width]
    at = text_columns(regular[0], list(zip(*(regular[1:] or regular), strict=True)))[0]

    def evened(row: Row) -> Row:
        while len(row) > width and not row[-1]:
            row = row[:-1]
        end = at + len(row) - width + 1
        if len(row) > width:
            return [*row[:at], f"{separator} ".join(row[at:end]), *row[end:]]
        return row + [""] * (width - len(row))

    return [evened(row) for row in rows]


def _is_header(rows: list[Row], column: int) -> bool:
    """Whether the first row is unlike those after it."""
    name, *cells = (row[column] for row in rows[:_ROWS_TO_TELL_A_HEADER] if column < len(row))
    if name.lower() in TEXT_NAMES or _lacks_numbers(rows):
        return True
    if not cells or any(map(_is_number, rows[0])):
        return False
    is_a_name = name.isidentifier() and count_words(name) <= 2
    return is_a_name and all(count_words(cell) > max(1, count_words(name)) for cell in cells if cell)


def _lacks_numbers(rows: list[Row]) -> bool:
    """Whether the rows after the first have columns of numbers, and the first has no number in any of them."""
    if len(rows) < 2:
        return False
    first, *rest = rows[:_ROWS_TO_TELL_A_HEADER]
    numeric = [
        index for index in range(len(first)) if fmean(index < len(row) and _is_number(row[index]) for row in rest) > 0.5
    ]
    return bool(numeric) and not any(_is_number(first[index]) for index in numeric)


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?[\d.,]+", cell) is not None
