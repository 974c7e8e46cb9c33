"""DATA on the command line, as inputs for one model."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analyzer import QuantplanError

from ...progress import Tell, silent
from ..factories import is_factory
from ..models.preprocessors import OWN_INPUTS
from ..models.source import Source
from . import pictures, sounds
from .arrays import read_arrays, read_factory
from .columns import describe_choice, named_columns
from .folders import files_in
from .generating import with_decoder_inputs
from .hub_data import is_hub_name, require_datasets
from .images import read_images
from .media import Media, media_column, media_of
from .normalization import read_normalization
from .rows import PLAIN, TABLES, Row, data_files, rows_of, rows_on_hub
from .samples import Sample, batches_like, check_count, example_tensors, reads_images_too
from .streams import suffix_of
from .texts import TextReader
from .tokens import check_tokens

_ARRAYS = (".safetensors", ".npz")
_FORMS = (
    "Give a folder of images, sounds or text, a .txt, .csv, .tsv, .json, .jsonl or .parquet, a .safetensors or .npz, "
    "OWNER/NAME of a data set on the hub, or file.py:factory."
)


def is_ready(data: str) -> bool:
    """Whether it holds the model's inputs as they are, and so goes through no preprocessing."""
    is_arrays = os.path.isfile(data) and suffix_of(Path(data)) in _ARRAYS
    return is_arrays or (is_factory(data) and not is_hub_name(data))


def check_data(data: str, length: int | None = None, columns: Sequence[str] = (), normalize: str | None = None) -> None:
    """Refuses what is wrong whatever the model, which is slow to load."""
    if is_hub_name(data):
        require_datasets(data)
    elif not (is_factory(data) or os.path.exists(data)):
        raise QuantplanError(f"There is no file or folder {data}. {_FORMS}")
    suffix = suffix_of(Path(data)) if os.path.isfile(data) else None
    if suffix not in (None, *PLAIN, *TABLES, *_ARRAYS):
        raise QuantplanError(f"Cannot tell what {data} holds. {_FORMS}")
    if length is not None and is_ready(data):
        raise QuantplanError(f"--length counts tokens, and {data} is no file of text. Drop it.")
    if columns and (is_ready(data) or suffix in PLAIN):
        raise QuantplanError(f"--column is for a table, and {data} is none. Drop it.")
    if normalize is not None and read_normalization(normalize) and (is_ready(data) or suffix in PLAIN):
        raise QuantplanError(f"--normalize is for images, and {data} has none. Drop it.")


def read_batches(
    data: str,
    source: Source,
    samples: int,
    *,
    length: int | None = None,
    columns: Sequence[str] = (),
    normalize: str | None = None,
    tell: Tell = silent,
) -> list[Any]:
    """Up to `samples` inputs, taken evenly from all of DATA, each laid out like the source's example.

    `length` bounds the tokens in a sample, `columns` names a table's text, `normalize` says what becomes of pixels,
    and `tell` hears how DATA was read.
    """
    data = os.fspath(data)
    check_count(samples)
    check_data(data, length, columns, normalize)
    if is_ready(data):
        batches = read_factory(data, source, samples) if is_factory(data) else read_arrays(Path(data), source, samples)
        check_tokens(source, batches)
        return batches
    found = _Reader(data, source, samples, columns, tell).read(length, normalize)
    check_tokens(source, found)
    if "decoder_input_ids" in example_tensors(source):
        found = with_decoder_inputs(found, source, tell)
    return batches_like(source, found, data)


@dataclass
class _Reader:
    """Looks in a file, a folder or a data set for what the model reads."""

    data: str
    source: Source
    count: int
    columns: Sequence[str]
    tell: Tell

    def read(self, length: int | None, normalize: str | None) -> list[Sample]:
        inputs = example_tensors(self.source)
        reads_text, reads_sound = "input_ids" in inputs, sounds.reads_sound(self.source)
        if length is not None and not reads_text:
            raise QuantplanError(f"--length counts tokens, and {self.source.name} reads no text. Drop it.")
        if normalize is not None and (reads_text or reads_sound):
            raise QuantplanError(
                f"--normalize is for a model of images alone, and {self.source.name} is none. Drop it."
            )
        if reads_text:
            if found := self._text(length):
                return found
            raise QuantplanError(
                f"There is no text in {self.data}. Give a sentence or more per line, under a header in a table."
            )
        if reads_sound:
            if files := self._media(sounds.SUFFIXES):
                return sounds.read_sounds(files, self.source, self.count, self.tell)
            raise QuantplanError(f"There are no sound files in {self.data}. Give WAV, FLAC, MP3 or Ogg files.")
        if files := self._media(pictures.SUFFIXES):
            return read_images(files, self.source, self.count, normalize, self.tell)
        if self._in_folder(sounds.SUFFIXES):
            raise QuantplanError(
                f"{self.source.name} has no feature extractor for the sounds in {self.data}. {OWN_INPUTS}"
            )
        raise QuantplanError(
            f"There are no images in {self.data}, and {self.source.name} does not read text: its inputs are "
            f"{', '.join(inputs)}. {OWN_INPUTS}"
        )

    def _text(self, length: int | None) -> list[Sample]:
        images = self._in_folder(pictures.SUFFIXES)
        sees = reads_images_too(self.source)
        paths = self._files(TABLES if images and sees else (*TABLES, *PLAIN))
        if images and not paths and not sees:
            return read_images(images, self.source, self.count, None, self.tell)
        if not (paths or images or is_hub_name(self.data)):
            return []
        reader = TextReader(self.source, self.count, length, self.tell)
        if paths and suffix_of(paths[0]) in PLAIN:
            if self.columns:
                raise QuantplanError(f"--column is for a table, and {self.data} has none. Drop it.")
            return reader.plain(paths)
        if images and not paths:
            return reader.lone_images(images)
        rows = self._rows(paths)
        found = reader.table(rows, self.columns, self.data)
        if not found and sees and (images := self._named_in(rows, pictures.SUFFIXES)):
            return reader.lone_images(images)
        return found

    def _media(self, suffixes: Collection[str]) -> list[Media]:
        if not self.columns and (files := self._in_folder(suffixes)):
            return files
        return self._named_in(self._rows(self._files(TABLES)), suffixes)

    def _named_in(self, rows: Sequence[Row], suffixes: Collection[str]) -> list[Media]:
        if self.columns and rows:
            keys = list(rows[0].values)
            column = keys[named_columns(keys, self.columns)[0]]
        elif column := next(filter(None, (media_column(row, suffixes) for row in rows)), ""):
            self.tell(describe_choice([column], self.data))
        return [media for row in rows for media in media_of(row, column)[:1]]

    def _in_folder(self, suffixes: Collection[str]) -> list[Media]:
        return list(map(Media.at, files_in(Path(self.data), suffixes)))

    def _files(self, suffixes: Sequence[str]) -> list[Path]:
        path = Path(self.data)
        if path.is_dir():
            return data_files(path, suffixes, self.tell)
        return [path] if path.is_file() and suffix_of(path) in suffixes else []

    def _rows(self, paths: Sequence[Path]) -> list[Row]:
        if is_hub_name(self.data):
            return rows_on_hub(self.data, self.count, self.tell)
        return rows_of(paths, self.count, self.columns, self.tell) if paths else []
