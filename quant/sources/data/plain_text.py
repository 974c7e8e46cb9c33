"""Files of plain text: as lines, or for a language model, as windows of the running text."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from analyzer import QuantplanError

from ...progress import Tell
from .rows import from_each
from .samples import spread
from .streams import DataFile
from .tokens import opening, plain_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_CHARACTERS_PER_TOKEN = 8  # at most, in any language that we know of


def lines_in(paths: Sequence[Path], count: int, tell: Tell) -> list[str]:
    def read(file: DataFile) -> list[str]:
        return file.sample(line.strip() for block in file.whole_lines() for line in block.split("\n") if line.strip())

    return spread([line for lines in from_each(paths, count, read, tell) for line in lines], count)


def windows_in(paths: Sequence[Path], count: int, tokenizer: "Tokenizer", length: int, tell: Tell) -> list[list[int]]:
    """Of a long text, only the places that are taken get tokenized. Short files are joined."""
    start, span = opening(tokenizer), _CHARACTERS_PER_TOKEN * length
    files = from_each(paths, count, lambda file: file.sample(filter(str.strip, _pieces(file, span))), tell)
    encode, room = partial(plain_ids, tokenizer), length - len(start)
    if sum(len(piece) for pieces in files for piece in pieces) > count * span:
        whole = [piece for pieces in files for piece in pieces if len(piece) == span or len(pieces) == 1]
        bodies = [encode(piece)[:room] for piece in spread(whole, count)]
    else:
        ids = encode("\n\n".join("".join(pieces) for pieces in files if pieces))
        bodies = [ids[at : at + room] for at in spread(range(0, len(ids) - room + 1, room), count)] or [ids]
    if any(files) and not any(bodies):
        raise QuantplanError(f"The model's tokenizer makes no tokens of {paths[0]}. Check the tokenizer's files.")
    return [body if body[: len(start)] == start else start + body for body in bodies if body]


def _pieces(file: DataFile, span: int) -> Iterator[str]:
    rest = ""
    for block in file.blocks():
        rest += block
        end = len(rest) - len(rest) % span
        yield from (rest[at : at + span] for at in range(0, end, span))
        rest = rest[end:]
    yield rest
