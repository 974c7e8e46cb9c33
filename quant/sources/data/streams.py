"""A file of text that is read in blocks, and of which only an even sample is kept."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from analyzer import QuantplanError
from analyzer.errors import brief

from ...files import BLOCK_BYTES, text_blocks
from .samples import Item

MAX_ROW = 4 * 2**20  # characters

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_THINNING = 3  # 2 would keep only one of two classes that take turns


def suffix_of(path: Path) -> str:
    """That of the file's format, under any compression."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


@dataclass
class DataFile:
    path: Path
    budget: int  # about how many bytes of it may be read
    wanted: int  # how many rows to keep at least
    is_cut: bool = False  # the budget did not reach to its end
    _read: int = 0

    def blocks(self) -> Iterator[str]:
        import pyarrow

        self._read = 0
        try:
            with open(self.path, "rb") as raw:
                file = pyarrow.input_stream(raw, compression=_COMPRESSIONS.get(self.path.suffix.lower()))
                for block in text_blocks(file, self.path):
                    self._read += len(block)
                    yield block
        except OSError as error:
            raise QuantplanError(f"Cannot read {self.path} ({brief(error)}). Copy or download it again.") from error

    def whole_lines(self) -> Iterator[str]:
        """Blocks that end where a line does, unless that line is longer than any row."""
        rest = ""
        for block in self.blocks():
            rest += block
            if end := rest.rfind("\n") + 1 or (len(rest) if len(rest) > MAX_ROW else 0):
                yield rest[:end]
                rest = rest[end:]
        yield rest

    def sample(self, rows: Iterable[Item]) -> list[Item]:
        """Evenly spaced rows, which come from its blocks. How many there are shows only at the end."""
        kept: list[Item] = []
        step = 1
        for index, row in enumerate(rows):
            if index and self._read > self.budget + BLOCK_BYTES:  # what has been read runs a block ahead
                self.is_cut = True
                break
            if index % step == 0:
                kept.append(row)
            if len(kept) > _THINNING * self.wanted:
                kept, step = kept[::_THINNING], step * _THINNING
        return kept
