"""The rows of CSV and TSV files."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import regex

from analyzer import QuantplanError

from ...progress import Tell
from .columns import TEXT_NAMES
from .streams import MAX_ROW, DataFile, suffix_of

_SEPARATORS = "\t;|,"  # where a header has several, the first wins
_NO_SEPARATOR = "\x1f"
_BLANK_ROWS = re.compile(r'(?:"?sep=."?\n|[\t;|, ]*\n)*')  # with Excel's hint
_LINE = re.compile(".+")
_MAX_TITLE_LINES = 10
_CHARACTERS_TO_SNIFF = 2000  # csv.Sniffer takes quadratic time


class _StrayQuote(Exception):
    """Its argument is the line."""


def table_rows(file: DataFile, columns: Sequence[str], tell: Tell) -> list[dict[str, str]]:
    path, known_names = file.path, TEXT_NAMES.union(map(str.lower, columns))

    def blocks() -> Iterator[str]:
        lines = file.whole_lines()
        return chain([_from_header(next(lines), known_names)], lines)

    if not (header := re.match(r"\n*(.+)\n", next(blocks()))):
        return []
    is_tsv = suffix_of(path) == ".tsv"
    separator = _separator(header[1], "\t" if is_tsv else ",")
    try:
        rows = _parsed(_whole_rows(blocks(), separator), path, separator, '"')
        names, kept = next(rows, ()), file.sample(rows)
    except _StrayQuote as line:
        if separator not in ("\t", _NO_SEPARATOR) and not is_tsv:
            raise QuantplanError(
                f'{path}, line {line}: stray quote. Close the cell, and write "" for a quote in it.'
            ) from None
        tell(f"{path} has a stray quote on line {line}, so all of its quotes were read as text.")
        rows = _parsed(blocks(), path, separator, False)
        names, kept = next(rows, ()), file.sample(rows)
    keys = [name.strip() for name in names]
    if kept and TEXT_NAMES.isdisjoint(map(str.lower, keys)) and all(map(str.isdecimal, columns)):
        tell(f"The first row of {path} was taken as its header: {keys!s:.100}.")
    keys = [f"{key} ({index + 1})" if key in keys[:index] else key for index, key in enumerate(keys)]
    return [dict(zip(keys, row, strict=True)) for row in kept]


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


def _parsed(blocks: Iterator[str], path: object, separator: str, quote: str | bool) -> Iterator[tuple[str, ...]]:
    """Every cell as a string, the header's too."""
    import pyarrow.csv

    reading = pyarrow.csv.ReadOptions(autogenerate_column_names=True, block_size=16 * MAX_ROW, use_threads=False)
    parsing = pyarrow.csv.ParseOptions(delimiter=separator, quote_char=quote, newlines_in_values=True)
    parsing.invalid_row_handler = lambda row: "error" if row.text.replace(separator, "").strip() else "skip"
    converting = pyarrow.csv.ConvertOptions(default_column_type=pyarrow.string())
    for block in filter(str.strip, blocks):
        if len(block) > MAX_ROW and not block.endswith("\n"):
            raise QuantplanError(f"{path} has a row of over 4 MiB. Shorten it, or use .jsonl.")
        try:
            table = pyarrow.csv.read_csv(pyarrow.BufferReader(f"{block}\n".encode()), reading, parsing, converting)
        except pyarrow.ArrowInvalid as error:
            cause = str(error).removeprefix("CSV parse error: ").splitlines()[0]
            raise QuantplanError(
                f"Cannot read {path} as a table ({cause}). "
                f"Put the header first, and quote cells that hold {separator!r}. For plain lines, use .txt."
            ) from error
        reading.autogenerate_column_names, reading.column_names = False, table.column_names
        yield from zip(*(column.to_pylist() for column in table.columns), strict=True)


def _whole_rows(blocks: Iterator[str], separator: str) -> Iterator[str]:
    """pyarrow has no strict mode: after a quote that is never closed, it would join rows without a word."""
    quoted_cell = regex.compile(rf'(?<![^\n{separator}])"(?:[^"]++|"")*+(?P<end>" *(?![^\n{separator}]))?')
    text, line, stray_line = "", 1, 0
    for block in blocks:
        text += block
        cells, end = list(quoted_cell.finditer(text)), len(text)
        if stray := next((cell for cell in cells if not cell["end"]), None):
            stray_line = line + text.count("\n", 0, stray.start())
            if stray.end() < len(text) or len(stray[0]) > MAX_ROW:
                raise _StrayQuote(stray_line)
            for cell in reversed(cells):  # it may close in the next block, so its row waits
                if cell.end() >= end:
                    end = min(end, text.rfind("\n", 0, cell.start()) + 1)
        yield text[:end]
        text, line = text[end:], line + text.count("\n", 0, end)
    if text:
        raise _StrayQuote(stray_line)
