"""The texts that a row holds: one, a pair such as a question and its passage, or the parts of a conversation."""

from collections.abc import Sequence
from typing import NamedTuple

from .chats import chat_in
from .columns import INSTRUCTION, named_columns, text_columns
from .rows import Row
from .samples import spread

_ROWS_TO_JUDGE = 200
_MAX_DEPTH = 8  # of nested JSON


class Record(NamedTuple):
    texts: dict[str, str]  # by column
    row: Row


def records_of(rows: Sequence[Row], columns: Sequence[str] = ()) -> tuple[list[Record], list[str]]:
    """Those that have text, and the columns that it is from. Nested keys are columns with names such as post.title."""
    cells = [_cells(_with_numbers_as_text(row.values)) for row in rows]
    judged = spread([each for each in cells if any(each.values())], _ROWS_TO_JUDGE)
    keys = list(dict.fromkeys(key for each in judged for key in each))
    if not keys:
        return [], []
    table = [[each.get(key, "") for each in judged] for key in keys]
    names = [keys[index] for index in (named_columns(keys, columns) if columns else text_columns(keys, table))]
    records = []
    for each, row in zip(cells, rows, strict=True):
        texts = {name: each[name] for name in names if each.get(name)}
        if any(character.isalpha() for text in texts.values() for character in text):
            records.append(Record(texts, row))
    return records, names


def _with_numbers_as_text(values: dict[str, object]) -> dict[str, object]:
    """Elsewhere a number is an id or a label, but it may be an instruction's input or its answer."""
    if INSTRUCTION not in values:
        return values
    return {key: str(each) if isinstance(each, int | float) else each for key, each in values.items()}


def _cells(value: object, path: tuple[str, ...] = ()) -> dict[str, str]:
    """The texts in a JSON value, by their paths of keys. Those of a list's items are joined."""
    if (chat := chat_in(value)) is not None:
        return {".".join(path): chat}
    if isinstance(value, str):
        return {".".join(path): value.strip()}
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
