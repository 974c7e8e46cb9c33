"""The text in CSV, TSV and JSON Lines files. A record is one text, or a pair such as a question and its passage."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from analyzer import QuantplanError

Record = tuple[str, ...]

_SEPARATORS = "\t,;|"
_TEXT_NAMES = {"text", "sentence", "content", "prompt", "question", "review", "document", "body", "input"}
_MIN_WORDS = 3  # fewer is a label, a name or an id
_LINES_TO_SNIFF = 200


def table_records(text: str, usual_separator: str) -> list[Record]:
    text = re.sub(r'\A"?sep=."?\n', "", text)  # Excel's hint
    head = "".join(text.splitlines(keepends=True)[:_LINES_TO_SNIFF])
    fits = {each: _fit(_rows(head, each)) for each in dict.fromkeys(usual_separator + _SEPARATORS)}
    separator = max(fits, key=fits.__getitem__)
    rows = _rows(text, separator if fits[separator] else "\x1f")
    if not rows:
        return []
    filled = [sum(map(bool, row)) for row in rows]
    start = next((index for index, count in enumerate(filled) if count > 1), 0) if _mode(filled) > 1 else 0
    width = _mode([len(row) for row in rows])
    rows = [row + [""] * (width - len(row)) for row in rows[start:]]  # past any title
    columns = _text_columns(rows[0], [[row[index] for row in rows[1:] or rows] for index in range(width)])
    # A header may have a second row, of units or of groups.
    start = next((index for index in (0, 1) if not _is_header(rows[index : index + 8], columns[0])), 2)
    return _records(rows[start:], columns)


def json_records(text: str, name: object) -> list[Record]:
    objects = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            item = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise QuantplanError(f"{name}, line {number}: not valid JSON. Write one object per line.") from error
        if item:
            objects.append(item if isinstance(item, dict) else {"text": item})
    keys = sorted({key for item in objects[:_LINES_TO_SNIFF] for key in item})
    if not keys:
        return []
    rows = [[_text_of(item.get(key)) for key in keys] for item in objects]
    columns = _text_columns(keys, list(zip(*rows, strict=True)))
    order = list(objects[0])
    return _records(rows, sorted(columns, key=lambda index: order.index(keys[index]) if keys[index] in order else 0))


def _text_of(value: Any) -> str:
    """A string, or the turns of a chat."""
    if isinstance(value, list):
        turns = (turn.get("content", turn.get("value")) if isinstance(turn, dict) else turn for turn in value)
        return "\n".join(turn for turn in turns if isinstance(turn, str))
    return value.strip() if isinstance(value, str) else ""


def _rows(text: str, separator: str) -> list[list[str]]:
    try:
        rows = list(csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True))
    except csv.Error:  # quotes that are part of the text, as in most TSV files
        rows = [line.split(separator) for line in text.split("\n")]
    return [cells for row in rows if any(cells := [cell.strip() for cell in row])]


def _fit(rows: list[list[str]]) -> float:
    """The share of rows that have the usual number of cells, if that is most of them and they have several."""
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    return count / len(rows) if width > 1 and count > len(rows) / 2 and len(rows[0]) <= width else 0.0


def _mode(numbers: list[int]) -> int:
    return Counter(numbers).most_common(1)[0][0]


def _text_columns(names: Sequence[str], columns: Sequence[Sequence[str]]) -> list[int]:
    """The wordiest column, and the next if it too holds sentences."""
    words = [fmean(len(re.findall(r"[^\W\d_]+", cell)) * (" " in cell or 0.1) for cell in cells) for cells in columns]
    letters = [fmean(sum(map(str.isalpha, cell)) for cell in cells[:_LINES_TO_SNIFF]) for cells in columns]
    rank = [(name.lower() in _TEXT_NAMES, *sizes) for name, *sizes in zip(names, words, letters, strict=True)]
    best, *others = sorted(range(len(columns)), key=rank.__getitem__, reverse=True)
    return sorted([best, *[index for index in others if words[index] >= _MIN_WORDS][:1]])


def _is_header(rows: list[list[str]], column: int) -> bool:
    """Whether the first of these rows is unlike most of the others."""

    def is_number(row: list[str], index: int) -> bool:
        return index < len(row) and re.fullmatch(r"[-+]?[\d.,]+", row[index]) is not None

    if rows and rows[0][column].lower() in _TEXT_NAMES:
        return True
    if len(rows) < 2:
        return False
    first, *rest = rows
    if numeric := [index for index in range(len(first)) if fmean(is_number(row, index) for row in rest) > 0.5]:
        return not any(is_number(first, index) for index in numeric)
    return first[column].isidentifier() and all(" " in row[column] for row in rest)


def _records(rows: list[list[str]], columns: list[int]) -> list[Record]:
    records = (tuple(row[index] for index in columns if any(map(str.isalpha, row[index]))) for row in rows)
    return [record for record in records if record]
