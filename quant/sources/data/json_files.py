"""The rows of JSON files: one on each line, those of an array, or those in one object."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from analyzer import QuantplanError

from ...files import BLOCK_BYTES
from .chats import chat_in
from .samples import spread
from .streams import DataFile, suffix_of

_MAX_VALUE = 256 * 2**20  # characters
_GAP = re.compile(r"[\s,]*")
_ARRAY = re.compile(r"\s*\[(?![^\n]*\][ \t]*\n\s*\[)")  # and not lines that are each a list
_LONGEST_WORD = 16  # such as -Infinity, which a block's end may cut


def json_rows(file: DataFile) -> list[object]:
    rows = file.sample(_values(file.blocks(), file.path))
    if suffix_of(file.path) == ".json" and len(rows) == 1 and isinstance(rows[0], dict):
        return spread(_rows_in(rows[0]), file.wanted)
    return rows


def _values(blocks: Iterator[str], name: object) -> Iterator[object]:
    """One at a time, since a file that is parsed whole takes many times its size."""
    text, line, decoder = next(blocks, ""), 1, json.JSONDecoder()
    opening = _ARRAY.match(text)
    at, is_in_array = opening.end() if opening else 0, bool(opening)
    while True:
        at = _GAP.match(text, at).end()  # type: ignore[union-attr]  # it may match nothing
        if is_in_array and text.startswith("]", at):
            at, is_in_array = at + 1, False
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            is_at_end = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_WORD
            if len(text) - at > _MAX_VALUE:
                raise QuantplanError(f"{name} has a value of over 256 MiB. Write one object per line.") from error
            if is_at_end and (more := "".join(islice(blocks, 1 + (len(text) - at) // BLOCK_BYTES))):
                text, at, line = text[at:] + more, 0, line + text.count("\n", 0, at)
                continue
            if at == len(text) and not is_in_array:
                return
            cause = "it is cut short" if error.pos >= len(text.rstrip()) else error.msg.removesuffix(" at")
            raise QuantplanError(
                f"{name}, line {line + error.lineno - 1}: not valid JSON ({cause}). "
                "Write an array of objects, or one object per line."
            ) from error
        except (ValueError, RecursionError) as error:
            raise QuantplanError(f"{name} nests too deeply, or has a number that is too long. Remove that.") from error
        yield value


def _rows_in(whole: dict[str, object]) -> list[object]:
    """As in {"data": [...]}, or by column or by id, as pandas writes them."""
    lists = {key: each for key, each in whole.items() if isinstance(each, list) and each and not chat_in(each)}
    if {"columns", "data"} <= lists.keys():
        return [dict(zip(map(str, lists["columns"]), row, strict=False)) for row in lists["data"] if type(row) is list]
    tables = {key: each for key, each in whole.items() if isinstance(each, dict)}
    if tables and len(tables) == len(whole):
        if not all(key.isdecimal() for each in tables.values() for key in each):
            return list(tables.values()) if len(tables) > 1 else [whole]
        lists = {key: list(each.values()) for key, each in tables.items()}
    if objects := [each for each in lists.values() if each and isinstance(each[0], dict)]:
        return (
            lists["train"] if "train" in lists else max(objects, key=lambda rows: len(rows) * (1 + _words_in(rows[0])))
        )
    if len(lists) == len(whole) and len({len(each) for each in lists.values()}) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [whole]


def _words_in(row: dict[str, object]) -> int:
    return sum(each.count(" ") for each in row.values() if isinstance(each, str))
