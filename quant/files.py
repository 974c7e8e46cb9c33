"""Reading text as people save it."""

import codecs
import os

from analyzer import QuantplanError

PathLike = str | os.PathLike[str]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: PathLike, max_bytes: int) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with or without a byte order mark, and with any line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise QuantplanError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise QuantplanError(f"{path} is over the size limit of {max_bytes / 2**20:g} MiB. Is it the right file?")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding) if encoding else _decode_narrow(data)
    except UnicodeDecodeError as error:
        raise QuantplanError(f"{path} is not a text file. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode_narrow(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        if b"\0" in data:
            raise
        return data.decode("cp1252")
