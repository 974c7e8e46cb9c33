"""DATA on the command line, as inputs for one model."""

import os
from pathlib import Path
from typing import Any

from analyzer import QuantplanError

from .arrays import read_arrays, read_factory
from .factories import is_factory
from .images import read_images
from .models import Source
from .texts import SUFFIXES as TEXT_SUFFIXES
from .texts import read_texts

_FORMS = "Give a folder of images, a .txt, .tsv, .csv or .jsonl of text, a .safetensors or .npz, or file.py:factory."


def read_batches(data: str, source: Source, samples: int) -> list[Any]:
    """Up to `samples` inputs, taken evenly from all of DATA, each laid out like the source's example."""
    if samples < 1:
        raise QuantplanError(f"The number of samples must be 1 or more, not {samples}.")
    data, suffix = os.fspath(data), Path(data).suffix.lower()
    if is_factory(data):
        return read_factory(data, source, samples)
    if os.path.isdir(data):
        return read_images(Path(data), source, samples)
    if not os.path.isfile(data):
        raise QuantplanError(f"There is no file or folder {data}. {_FORMS}")
    if suffix in TEXT_SUFFIXES:
        return read_texts(Path(data), source, samples)
    if suffix in (".safetensors", ".npz"):
        return read_arrays(Path(data), source, samples)
    raise QuantplanError(f"Cannot tell what {data} holds. {_FORMS}")
