"""Which columns of a table hold its text."""

import re
from collections.abc import Sequence
from statistics import fmean

from analyzer import QuantplanError
from analyzer.errors import suggest

from .chats import Chat

INSTRUCTION = "instruction"
TEXT_NAMES = {
    "text", "sentence", "content", "prompt", "question", "review", "document", "body", "input", "messages", INSTRUCTION,
}  # fmt: skip

_ANSWERS = ("output", "response", "answer", "completion")
_PASSAGES = ("passage", "passages", "positive", "pos", "document", "documents", "doc", "context", "text")
# Names that tell a column's place. A layout needs its first column and one more. Earlier names win.
_LAYOUTS = (
    ((INSTRUCTION,), ("input", "context"), _ANSWERS),
    (("query", "question", "anchor"), (*_PASSAGES, *_ANSWERS)),
)
_BESIDE_A_CHAT = ("tools", "functions", "system")

_SENTENCE_WORDS = 3  # fewer make a label, a name or an id
_LABEL_WORDS = 6  # up to here, a cell that many rows share is a label. So is one that all share.
_CELLS_TO_JUDGE = 200
_CHARACTERS_TO_JUDGE = 2000
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese are written without spaces.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f]")
_UNSPACED_PER_WORD = 2
_NO_WORD = re.compile(r"[\d_@/\\]")  # these mark ids, addresses and paths


def text_columns(names: Sequence[str], columns: Sequence[Sequence[str]]) -> list[int]:
    """The column of text, and the next wordiest too if it holds sentences. They come in the table's order.

    A chat comes first, and has a second column only if it lacks a side. An instruction or a question has what
    belongs to it, in the order of reading.
    """
    columns = [cells[:: len(cells) // _CELLS_TO_JUDGE + 1] for cells in columns]
    lowered = [name.lower() for name in names]
    chats = [[cell for cell in cells if isinstance(cell, Chat)] for cells in columns]
    if not any(chats) and (laid_out := _by_layout(lowered)):
        return laid_out
    words = [_wordiness(cells) for cells in columns]
    has_sentences = [count >= _SENTENCE_WORDS for count in words]

    def merit(index: int) -> tuple[float, ...]:
        letters = sum(character.isalpha() for cell in columns[index] for character in cell[:_CHARACTERS_TO_JUDGE])
        return has_sentences[index], lowered[index] in TEXT_NAMES and letters > 0, words[index], letters

    by_merit = sorted(range(len(columns)), key=merit, reverse=True)
    best = next((index for index in by_merit if chats[index]), by_merit[0])
    others = [index for index in by_merit if index != best and has_sentences[index]]
    if chats[best]:
        lacks_a_side = all(len({turn["role"] for turn in chat.turns} - {"system"}) < 2 for chat in chats[best])
        lacks_a_side |= all(chat.turns[-1]["role"] == "user" for chat in chats[best])
        others = [index for index in others if lacks_a_side and not lowered[index].startswith(_BESIDE_A_CHAT)]
    return sorted([best, *others[:1]])


def named_columns(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Columns by their names, or by their numbers from 1."""
    return [_index_of(name, names) for name in wanted]


def describe_choice(names: Sequence[str], origin: object) -> str:
    *others, last = (f"column {name!r:.60}" for name in names)
    taken = f"{', '.join(others)} and {last}" if others else last
    return f"Reading {taken} of {origin}. For another, add --column."


def _index_of(wanted: str, names: Sequence[str]) -> int:
    if wanted in names:
        return names.index(wanted)
    if wanted.lower() in (lowered := [name.lower() for name in names]):
        return lowered.index(wanted.lower())
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    raise QuantplanError(f"The data has no column {wanted!r}.{suggest(wanted, (name[:60] for name in names))}")


def _by_layout(names: Sequence[str]) -> list[int]:
    for layout in _LAYOUTS:
        first, *rest = (next((names.index(name) for name in each if name in names), None) for each in layout)
        if first is not None and (others := [index for index in rest if index is not None]):
            return [first, *others]
    return []


def _wordiness(cells: Sequence[str]) -> float:
    words = fmean(map(_count_words, cells))
    is_label = len(set(cells)) <= len(cells) / 4 and (words < _LABEL_WORDS or len(set(cells)) == 1)
    return min(words, _SENTENCE_WORDS - 1) if is_label else words


def _count_words(cell: str) -> float:
    spaced, unspaced = _UNSPACED.subn(" ", cell[:_CHARACTERS_TO_JUDGE])
    words = [each for each in spaced.split() if any(map(str.isalpha, each)) and not _NO_WORD.search(each)]
    return len(words) + unspaced / _UNSPACED_PER_WORD
