"""Reading text as people save it, and writing without ever leaving half a file."""

import codecs
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from analyzer import QuantplanError

PathLike = str | os.PathLike[str]

_WRITABLE = 0o222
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


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "quantplan")


def check_writable(path: PathLike) -> None:
    """Refuse a bad output path before any long work."""
    folder = Path(path).resolve().parent
    if not folder.is_dir():
        raise QuantplanError(f"Cannot write {path}: there is no folder {folder}. Create it first.")
    for place in (Path(path), folder):
        # The mode counts even for root, who could write there all the same.
        if place.exists() and not (os.access(place, os.W_OK) and place.stat().st_mode & _WRITABLE):
            raise QuantplanError(f"Cannot write {path}: {place} is read-only. Choose another path, or allow writing.")


def check_output(path: PathLike, is_folder: bool) -> None:
    check_writable(path)
    if is_folder and os.path.exists(path) and not os.path.isdir(path):
        raise QuantplanError(f"Cannot write to {path}: it is a file. Give a folder, or a name such as model.onnx.")
    if not is_folder and os.path.isdir(path):
        raise QuantplanError(f"Cannot write {path}: it is a folder. Give a file name.")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A scratch path of the same name to write a file at. It becomes `path` only if the block succeeds."""
    check_writable(path)
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise QuantplanError(f"Cannot write {path}: it is not a regular file. Give a file name.")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".quantplan-") as folder:
            scratch = Path(folder, target.name)
            yield scratch
            if target.exists():
                shutil.copymode(target, scratch)
            os.replace(scratch, target)
    except OSError as error:
        raise QuantplanError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error


@contextmanager
def replacing_files(folder: PathLike, first: Sequence[str] = ()) -> Iterator[Path]:
    """A scratch folder to write files in. If the block succeeds, a new folder appears whole.

    In a folder that exists, the files replace those of their names, `first` first, and its other files stay.
    """
    check_output(folder, is_folder=True)
    target = Path(folder).resolve()
    try:
        with tempfile.TemporaryDirectory(
            dir=target if target.is_dir() else target.parent, prefix=".quantplan-"
        ) as home:
            scratch = Path(home, target.name)
            scratch.mkdir()
            yield scratch
            if not target.exists():
                os.replace(scratch, target)
                return
            for name in dict.fromkeys([*first, *sorted(os.listdir(scratch))]):
                if (target / name).exists():
                    shutil.copymode(target / name, scratch / name)
                os.replace(scratch / name, target / name)
    except OSError as error:
        raise QuantplanError(f"Cannot write {folder}: {error.strerror or error}. Choose another path.") from error


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode("utf-8"))
