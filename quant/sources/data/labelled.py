"""Samples with their classes: a subfolder's name, or a table's column."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from analyzer import QuantplanError
from analyzer.capture.inputs import read_example, sample_count
from analyzer.errors import listed

from ...files import read_text
from ...progress import Tell, silent
from ..models.source import Source
from . import pictures, sounds
from .columns import describe_choice, named_columns
from .folders import files_in
from .hub_data import is_hub_name
from .images import read_images
from .media import Media, media_column, media_of, opened
from .reading import is_ready
from .records import records_of
from .rows import TABLES, Row, data_files, rows_of, rows_on_hub
from .samples import Sample, batches_like, example_tensors, spread
from .streams import MAX_ROW, suffix_of
from .texts import TextReader
from .tokens import check_tokens

_COLUMNS = ("label", "labels", "class", "target", "category", "sentiment", "y")
_UNLABELLED = {"", "-1", "None", "nan"}  # as a test split has them
_WHERE = "Give a subfolder for each class, or a table with a column named label."
_TEXT, _FILE = "text", "file"


class Labelled(NamedTuple):
    batches: list[Any]
    labels: list[str]  # of each sample, in order
    classes: set[str]  # all that the data has, sampled or not


def read_labelled(
    data: str, source: Source, count: int, length: int | None, columns: Sequence[str], normalize: str | None, tell: Tell
) -> Labelled:
    """As `read_batches` reads them."""
    if is_ready(data):
        raise QuantplanError(f"--labels finds no labels in {data}. {_WHERE}")
    reads_text = "input_ids" in example_tensors(source)
    suffixes = {".txt"} if reads_text else sounds.SUFFIXES if sounds.reads_sound(source) else pictures.SUFFIXES
    pairs = _in_subfolders(Path(data), suffixes, columns) or _in_a_table(data, count, columns, tell)
    if reads_text:
        samples, labels = _texts(pairs, source, count, length, columns, data, tell)
    else:
        samples, labels = _media(pairs, source, count, suffixes, columns, normalize, tell)
    if not samples:
        raise QuantplanError(f"{data} has no labelled samples of the kind that {source.name} reads. {_WHERE}")
    check_tokens(source, samples)
    batches = batches_like(source, samples, data)
    taken = sum(sample_count(read_example(batch)) for batch in batches)
    return Labelled(batches, labels[:taken], {label for _, label in pairs})


def _in_subfolders(folder: Path, suffixes: set[str], columns: Sequence[str]) -> list[tuple[Row, str]]:
    """Nothing if a table lies above the files or among them, as it then has their labels."""
    files = [] if columns else [path for path in files_in(folder, suffixes) if path.parent != folder]
    places = {folder, *(path.parent for path in files)}
    if any(path.parent in places for path in files_in(folder, TABLES)):
        return []
    # Each class may keep its files in a folder of one name, as in cat/images.
    level = int(len({path.parent.name for path in files}) < min(len(places) - 1, 2))
    return [(Row({_FILE: str(path.relative_to(folder))}, folder), path.parents[level].name) for path in files]


def _in_a_table(data: str, count: int, columns: Sequence[str], tell: Tell) -> list[tuple[Row, str]]:
    if is_hub_name(data):
        rows = rows_on_hub(data, count, tell)
    else:
        paths = data_files(Path(data), TABLES, tell) if os.path.isdir(data) else [Path(data)]
        is_table = paths and suffix_of(paths[0]) in TABLES
        rows = rows_of(paths, count, columns, tell) if is_table else []
    if not rows:
        raise QuantplanError(f"--labels finds no labels in {data}. {_WHERE}")
    keys = {key.lower(): key for key in rows[0].values}
    if (column := next((keys[name] for name in _COLUMNS if name in keys), None)) is None:
        raise QuantplanError(
            f"None of the columns of {data} ({listed(keys.values())}) is named label. Rename that one."
        )
    tell(f"The labels are in column {column!r:.60} of {data}.")
    hidden = None if columns else column  # so that it is not taken for the text. Named columns keep their numbers.
    samples = (Row({key: each for key, each in row.values.items() if key != hidden}, row.folder) for row in rows)
    pairs = list(zip(samples, (_word(row.values.get(column)) for row in rows), strict=True))
    words = {label for _, label in pairs} - _UNLABELLED
    no_labels = _UNLABELLED - {"-1"} if words == {"1"} else _UNLABELLED  # two classes are often -1 and 1
    if unlabelled := sum(label in no_labels for _, label in pairs):
        tell(f"{unlabelled:,} of the rows have no label, and were passed over.")
    return [pair for pair in pairs if pair[1] not in no_labels]


def _word(label: object) -> str:
    """A spreadsheet writes 1 as 1.0."""
    if isinstance(label, list | dict):
        raise QuantplanError("A sample has several labels, and accuracy needs one. Drop --labels.")
    word = str(int(label) if isinstance(label, bool) else label).strip()
    return word.removesuffix(".0") if word.removesuffix(".0").lstrip("-").isdecimal() else word


def _texts(
    pairs: list[tuple[Row, str]],
    source: Source,
    count: int,
    length: int | None,
    columns: Sequence[str],
    origin: str,
    tell: Tell,
) -> tuple[list[Sample], list[str]]:
    if pairs and pairs[0][0].values.keys() == {_FILE}:  # each file is one text
        files = ((Path(row.folder or "", str(row.values[_FILE])), label) for row, label in spread(pairs, count))
        pairs, columns = [(Row({_TEXT: read_text(path, MAX_ROW)}, None), label) for path, label in files], [_TEXT]
    labels = {id(row): label for row, label in pairs}
    records, names = records_of([row for row, _ in pairs], columns)
    rows = [record.row for record in spread(records, count)]
    if records and not columns:
        tell(describe_choice(names, origin))
    samples = TextReader(source, count, length, tell).table(rows, names, origin) if rows else []
    return samples, [labels[id(row)] for row in rows]


def _media(
    pairs: list[tuple[Row, str]],
    source: Source,
    count: int,
    suffixes: set[str],
    columns: Sequence[str],
    normalize: str | None,
    tell: Tell,
) -> tuple[list[Sample], list[str]]:
    found = (media_column(row, suffixes) for row, _ in pairs)
    keys = list(pairs[0][0].values) if pairs else []
    column = keys[named_columns(keys, columns)[0]] if columns and keys else next(filter(None, found), None)
    labels = {media: label for row, label in pairs for media in media_of(row, column)[:1]}
    if not labels:
        return [], []
    if sounds.reads_sound(source):
        files = spread(list(labels), count)
        return [sounds.read_sounds([file], source, 1, tell)[0] for file in files], [labels[file] for file in files]

    def if_readable(file: Media) -> Media:
        pictures.pixels_of(file, span)
        return file

    span = pictures.span_of(spread(list(labels), count), silent)
    files = list(opened(list(labels), count, if_readable, pictures.FAULTS, tell))
    return read_images(files, source, len(files), normalize, tell), [labels[file] for file in files]
