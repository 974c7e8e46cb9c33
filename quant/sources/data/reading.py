"""DATA on the command line, as inputs for one model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from analyzer import QuantplanError

from ...progress import Tell, silent
from ..factories import is_factory
from ..models.source import Source
from . import images, sounds, texts
from .arrays import read_arrays, read_factory
from .folders import files_in
from .generating import with_decoder_inputs
from .samples import OWN_INPUTS, Sample, batches_like, check_count, example_tensors

_ARRAY_SUFFIXES = (".safetensors", ".npz")
_FORMS = (
    "Give a folder of images or sounds, a .txt, .tsv, .csv or .jsonl of text, a .safetensors or .npz, "
    "or file.py:factory."
)


def check_data(data: str, length: int | None = None, columns: Sequence[str] = ()) -> None:
    """Refuses what is wrong whatever the model, which is slow to load."""
    suffix = Path(data).suffix.lower() if os.path.isfile(data) else None
    if not (is_factory(data) or os.path.exists(data)):
        raise QuantplanError(f"There is no file or folder {data}. {_FORMS}")
    if suffix not in (None, *texts.SUFFIXES, *_ARRAY_SUFFIXES):
        raise QuantplanError(f"Cannot tell what {data} holds. {_FORMS}")
    if length is not None and suffix not in texts.SUFFIXES:
        raise QuantplanError(f"--length counts tokens, and {data} is no file of text. Drop it.")
    if columns and suffix not in texts.TABLE_SUFFIXES:
        raise QuantplanError(f"--column is for a .csv, .tsv or .jsonl file, and {data} is none. Drop it.")


def read_batches(
    data: str,
    source: Source,
    samples: int,
    *,
    length: int | None = None,
    columns: Sequence[str] = (),
    tell: Tell = silent,
) -> list[Any]:
    """Up to `samples` inputs, taken evenly from all of DATA, each laid out like the source's example.

    `length` bounds the tokens in a sample, `columns` names a table's text, and `tell` hears how DATA was read.
    """
    data, path = os.fspath(data), Path(data)
    check_count(samples)
    check_data(data, length, columns)
    if is_factory(data):
        return read_factory(data, source, samples)
    if path.is_dir():
        found = _read_folder(path, source, samples, tell)
    elif path.suffix.lower() in _ARRAY_SUFFIXES:
        return read_arrays(path, source, samples)
    else:
        found = texts.read_texts(path, source, samples, length, columns, tell)
    if "decoder_input_ids" in example_tensors(source):
        found = with_decoder_inputs(found, source, tell)
    return batches_like(source, found, path)


def _read_folder(folder: Path, source: Source, samples: int, tell: Tell) -> list[Sample]:
    if sounds.reads_sound(source):
        return sounds.read_sounds(folder, source, samples, tell)
    if paths := list(files_in(folder, images.SUFFIXES)):
        return images.read_images(paths, source, samples, tell)
    if any(files_in(folder, sounds.SUFFIXES)):
        raise QuantplanError(f"{source.name} has no feature extractor for the sounds in {folder}. {OWN_INPUTS}")
    raise QuantplanError(f"There are no images in {folder}. For text or arrays, name the file itself.")
