"""Reading text as people save it."""

import json
import os

from analyzer import QuantplanError

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, max_bytes: int) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise QuantplanError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise QuantplanError(f"{path} is over the size limit of {max_bytes / 2**20:g} MiB. Is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise QuantplanError(
            f"{path}, line {line}: not valid {error.encoding.upper()}. It is cut short, is not a text file, or has a "
            "code page such as Windows-1252, which cannot be told from others. Mend it, or save the file as UTF-8."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
