"""A file of text, through the model's own tokenizer."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from analyzer import QuantplanError

from ..files import read_text
from .models import Source
from .samples import OWN_INPUTS, batches_like, example_tensors, from_hub, spread
from .tables import Record, json_records, table_records

SUFFIXES = (".txt", ".tsv", ".csv", ".jsonl")
MAX_BYTES = 256 * 2**20
WINDOW = 256  # tokens

_CHARACTERS_PER_WINDOW = 8 * WINDOW  # enough in any language that we know of


def read_texts(path: Path, source: Source, samples: int) -> list[Any]:
    inputs = example_tensors(source)
    if "input_ids" not in inputs:
        raise QuantplanError(f"{source.name} does not read text: its inputs are {', '.join(inputs)}. {OWN_INPUTS}")
    text, suffix = read_text(path, MAX_BYTES), path.suffix.lower()
    records = _records(text, path)
    if not records:
        raise QuantplanError(f"There is no text in {path}. Give a file with a sentence or more per line.")
    tokenizer = from_hub(source, "tokenizer", _tokenizer)
    if tokenizer is None:
        raise QuantplanError(f"{source.name} comes with no tokenizer. {OWN_INPUTS}")
    config = source.model.config
    length = min(WINDOW, tokenizer.model_max_length, _positions(source.model))
    causal = "decoder_input_ids" not in inputs and getattr(source.model, "can_generate", bool)()
    if causal and suffix == ".txt":
        encoded = [{"input_ids": ids[None]} for ids in _windows(text, tokenizer, length, samples)]
    else:
        chosen = [("\n".join(record),) if causal else record for record in spread(records, samples)]
        encoded = [dict(tokenizer(*each, truncation=True, max_length=length, return_tensors="pt")) for each in chosen]
    return batches_like(source, [_completed(each, config) for each in encoded], path)


def _positions(model: Any) -> int:
    """A table of positions that has a padding row, as RoBERTa's does, starts counting after it."""
    limit = getattr(model.config, "max_position_embeddings", None) or WINDOW
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding) and each.num_embeddings == limit]
    return limit - max((table.padding_idx + 1 for table in tables if table.padding_idx is not None), default=0)


def _records(text: str, path: Path) -> list[Record]:
    match path.suffix.lower():
        case ".txt":
            return [(line.strip(),) for line in text.split("\n") if line.strip()]
        case ".jsonl":
            return json_records(text, path)
        case suffix:
            return table_records(text, "\t" if suffix == ".tsv" else ",")


def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what a folder without its files gives
        raise FileNotFoundError("there are no tokenizer files")
    return tokenizer


def _windows(text: str, tokenizer: Any, length: int, count: int) -> list[Tensor]:
    """Running text, cut into equal windows. Of a long text, only the places that are taken get tokenized."""

    def encode(part: str) -> Tensor:
        return torch.tensor(tokenizer(part, verbose=False)["input_ids"])

    if len(text) > count * _CHARACTERS_PER_WINDOW:
        starts = spread(range(0, len(text) - _CHARACTERS_PER_WINDOW + 1, _CHARACTERS_PER_WINDOW), count)
        return [encode(text[start : start + _CHARACTERS_PER_WINDOW])[:length] for start in starts]
    windows = encode(text).split(length)
    return spread([window for window in windows if len(window) == len(windows[0])], count)


def _completed(encoded: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """With the inputs that a tokenizer may leave out. A decoder is fed the same text, one step behind."""
    ids = encoded["input_ids"]
    start = torch.full((1, 1), getattr(config, "decoder_start_token_id", None) or 0)
    ones = torch.ones_like(ids)
    others = {"attention_mask": ones, "token_type_ids": torch.zeros_like(ids), "decoder_attention_mask": ones}
    return {**others, "decoder_input_ids": torch.cat([start, ids[:, :-1]], 1), **encoded}
