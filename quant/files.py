"""Reading text as people save it."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from typing import BinaryIO

from analyzer import QuantplanError

PathLike = str | os.PathLike[str]

BLOCK_BYTES = 2**20


def read_text(path: PathLike, max_bytes: int) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise QuantplanError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise QuantplanError(f"{path} is over the size limit of {max_bytes / 2**20:g} MiB. Is it the right file?")
    return "".join(text_blocks(io.BytesIO(data), path))


def text_blocks(file: BinaryIO, name: object) -> Iterator[str]:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends."""
    data, line = file.read(BLOCK_BYTES), 1
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(json.detect_encoding(data))(), translate=True)
    while data:
        following = file.read(BLOCK_BYTES)
        try:
            text = decoder.decode(data, final=not following)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding).count("\n")
            raise QuantplanError(
                f"{name}, line {line}: not valid {error.encoding.upper()}. It is cut short, is not a text file, "
                "or has a code page such as Windows-1252, which cannot be told from others. "
                "Mend it, or save the file as UTF-8."
            ) from error
        yield text
        data, line = following, line + text.count("\n")
