"""A file of text, through the model's own tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from analyzer import QuantplanError
from analyzer.errors import brief

from ...files import read_text
from ...progress import Tell
from ..models.source import Source
from .chats import Chat
from .samples import OWN_INPUTS, Sample, example_tensors, spread
from .tables import Record, json_records, table_records
from .tokens import is_causal, opening, tokenizer_of, window_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl")
SUFFIXES = (".txt", *TABLE_SUFFIXES)
MAX_BYTES = 256 * 2**20

_CHARACTERS_PER_TOKEN = 8  # at most, in any language that we know of


def read_texts(
    path: Path, source: Source, samples: int, length: int | None, columns: Sequence[str], tell: Tell
) -> list[Sample]:
    inputs = example_tensors(source)
    if "input_ids" not in inputs:
        raise QuantplanError(f"{source.name} does not read text: its inputs are {', '.join(inputs)}. {OWN_INPUTS}")
    text = read_text(path, MAX_BYTES)
    records = _records(text, path, samples, columns, tell)
    if not records:
        raise QuantplanError(
            f"There is no text in {path}. Give a sentence or more per line, under a header in a table."
        )
    tokenizer, causal = tokenizer_of(source), is_causal(source)
    length = window_length(source, tokenizer, length)
    if causal and path.suffix.lower() == ".txt":
        return [token_sample(ids) for ids in _windows(text, tokenizer, length, samples)]
    chosen = spread(records, samples)
    if causal and not tokenizer.chat_template and any(isinstance(record[0], Chat) for record in chosen):
        tell(f"{source.name} has no chat template, so the turns of each chat were joined as plain text.")
    return [_encoded(record, tokenizer, length, causal) for record in chosen]


def token_sample(ids: Sequence[int]) -> Sample:
    """With the inputs that a tokenizer may leave out."""
    row = torch.tensor([ids])
    return {"input_ids": row, "attention_mask": torch.ones_like(row), "token_type_ids": torch.zeros_like(row)}


def _records(text: str, path: Path, samples: int, columns: Sequence[str], tell: Tell) -> list[Record]:
    match path.suffix.lower():
        case ".txt":
            return [(line.strip(),) for line in text.split("\n") if line.strip()]
        case ".jsonl":
            records = json_records(text, path, columns)
        case _:
            records = table_records(text, path, samples, columns, tell)
    if records and not columns:
        taken = " and ".join(f"column {name!r:.60}" for name in records.columns)
        tell(f"Reading {taken} of {path}. For another, add --column.")
    return records


def _encoded(record: Record, tokenizer: "Tokenizer", length: int, causal: bool) -> Sample:
    if isinstance(record[0], Chat) and tokenizer.chat_template:
        # The template writes the special tokens itself.
        ids = tokenizer(_templated(record, tokenizer), add_special_tokens=False, verbose=False)["input_ids"]
        return token_sample(ids[:length])
    texts = ["\n".join(record)] if causal else map(str, record)
    encoded = tokenizer(*texts, truncation=True, max_length=length)
    return token_sample(encoded["input_ids"]) | {name: torch.tensor([row]) for name, row in encoded.items()}


def _templated(record: Record, tokenizer: "Tokenizer") -> str:
    """A second column may hold the answer to the first's last turn."""
    chat, *rest = record
    assert isinstance(chat, Chat)
    turns = chat.turns
    if rest and turns[-1]["role"] == "user":
        answer = rest[0].turns if isinstance(rest[0], Chat) else [{"role": "assistant", "content": rest[0]}]
        turns = turns + answer if answer[0]["role"] == "assistant" else answer
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False)
    except Exception as error:
        roles = ", ".join(turn["role"] for turn in turns[:6])
        raise QuantplanError(
            f"The model's chat template refuses a chat with the turns {roles} ({brief(error)}). Change the data to fit."
        ) from error


def _windows(text: str, tokenizer: "Tokenizer", length: int, count: int) -> list[list[int]]:
    """Running text, cut into equal windows. Of a long text, only the places that are taken get tokenized."""

    def encode(part: str) -> list[int]:
        return tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]

    start = opening(tokenizer)
    room, span = length - len(start), _CHARACTERS_PER_TOKEN * length
    if len(text) > count * span:
        bodies = [encode(text[at : at + span])[:room] for at in spread(range(0, len(text) - span + 1, span), count)]
    else:
        ids = encode(text)
        bodies = [ids[at : at + room] for at in spread(range(0, len(ids) - room + 1, room), count)] or [ids]
    return [start + body for body in bodies if body]
