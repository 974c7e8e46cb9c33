"""The tokens that stand around what a model writes: those of its chat template, or only its start and end tokens."""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from analyzer import QuantplanError

from .chats import turn
from .conversations import Conversation, templated
from .tokens import opening, plain_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST_QUESTION = 24  # tokens
_PLACE = "QUANTPLAN"  # stands for a turn's words


class Form(NamedTuple):
    opening: list[int]  # before the first text or question
    to_answer: list[int]  # between a question and its answer. Plain text has neither.
    to_next: list[int]  # between one text, or one answer, and the next text or question
    ends: frozenset[int] = frozenset()  # with which the model ends a turn


def plain_form(tokenizer: "PreTrainedTokenizerBase") -> Form:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return Form(opening(tokenizer), [], end + opening(tokenizer))


def chat_form(tokenizer: "PreTrainedTokenizerBase") -> Form:
    turns = [turn(role, _PLACE) for role in ("user", "assistant", "user")]
    pieces = templated(Conversation(turns), tokenizer).split(_PLACE)
    if len(pieces) != len(turns) + 1:
        raise QuantplanError("it does not write each turn once")
    start, to_answer, to_next = (plain_ids(tokenizer, piece) for piece in pieces[:-1])
    marks = set(tokenizer.get_added_vocab().values())
    closing = [next((token for token in each if token in marks), None) for each in (to_answer, to_next)]
    return Form(
        start, to_answer, to_next, frozenset(each for each in (*closing, tokenizer.eos_token_id) if each is not None)
    )


class Script:
    """Keeps one text to its form. In a chat, the model writes both sides."""

    def __init__(self, form: Form, first_words: Iterator[int]) -> None:
        self._form, self._first_words = form, first_words
        self._due: deque[int] = deque()
        self._asked: int | None = 0  # tokens of the question so far; None during an answer

    def next_token(self, drawn: int) -> int:
        if not self._due and self._form.to_answer:
            self._end_turn_if_due(drawn in self._form.ends)
        return self._due.popleft() if self._due else drawn

    def _end_turn_if_due(self, has_ended: bool) -> None:
        if self._asked is None:
            if has_ended:
                self._due, self._asked = deque([*self._form.to_next, next(self._first_words)]), 0
        elif has_ended or self._asked == _LONGEST_QUESTION:
            self._due, self._asked = deque(self._form.to_answer), None
        else:
            self._asked += 1
