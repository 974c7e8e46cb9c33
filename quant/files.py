"""Reading text as people save it."""

import os
import re
import warnings

from analyzer import QuantplanError

PathLike = str | os.PathLike[str]

# Given a free choice, chardet takes short Western text for Hebrew or Cyrillic.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_text(path: PathLike, max_bytes: int) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with or without a byte order mark, and with any line ends."""
    import chardet

    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise QuantplanError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise QuantplanError(f"{path} is over the size limit of {max_bytes / 2**20:g} MiB. Is it the right file?")
    encoding = chardet.detect(
        data, max_bytes=max_bytes, include_encodings=_ENCODINGS, no_match_encoding=None, compat_names=False
    )["encoding"]
    if encoding in (None, "cp1252") and _is_mostly_utf8(data):
        encoding = "utf-8"  # so that one stray byte is refused by its place, and does not garble all the rest
    if encoding is None:
        raise QuantplanError(
            f"{path} is not a text file, or has control codes or an unknown encoding. Save it as plain UTF-8."
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise QuantplanError(
            f"{path}, line {line}: not valid {error.encoding.upper()}. The file is cut short or mixes encodings. "
            "Mend or remove that line."
        ) from error
    # Almost any bytes are valid Windows-1252, so this reading cannot be proved right.
    if encoding == "cp1252" and (found := re.search(r"[^\0-\x7f].{0,20}", text)):
        warnings.warn(
            f"{path} is not valid UTF-8, so it was read as Windows-1252. "
            f"If {found[0].strip()!r} is garbled, save it as UTF-8.",
            stacklevel=1,
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether most of the bytes beyond ASCII form UTF-8 characters, which in other encodings is rare."""
    plain, valid = len(data.decode("ascii", "ignore")), len(data.decode("utf-8", "ignore").encode())
    return valid - plain > len(data) - valid
