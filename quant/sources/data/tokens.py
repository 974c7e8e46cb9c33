"""How a model's samples of text start and end, and which tokens it knows."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, read_example

from ..models.config_examples import special_tokens
from ..models.preprocessors import TOKENIZER
from ..models.source import Source
from .samples import Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

WINDOW = 256  # tokens

_TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "labels"}
_LONGEST_OPENING = 200  # characters


def token_sample(ids: Sequence[int]) -> Sample:
    row = torch.tensor([ids])
    return {"input_ids": row, "attention_mask": torch.ones_like(row)}


def are_text_alone(model: nn.Module, batches: Iterable[Arguments]) -> bool:
    return all({"input_ids"} <= dict(batch.named_tensors(model)).keys() <= _TEXT_INPUTS for batch in batches)


def tokens_of(model: nn.Module, batch: Arguments) -> Tensor:
    return dict(batch.named_tensors(model))["input_ids"]


def whole_characters(text: str) -> str:
    """JSON can hold half of a character, on which a tokenizer fails."""
    return text.encode(errors="replace").decode()


def plain_ids(tokenizer: "PreTrainedTokenizerBase", text: str) -> list[int]:
    return tokenizer(whole_characters(text), add_special_tokens=False, verbose=False)["input_ids"]


def is_opened(tokenizer: "PreTrainedTokenizerBase", text: str) -> bool:
    """Whether a text has its start tokens already, as one that has been through a chat template has."""
    start = opening(tokenizer)
    return bool(start) and plain_ids(tokenizer, text[:_LONGEST_OPENING])[: len(start)] == start


def opening(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """The special tokens that the tokenizer puts before every text."""
    marked, plain = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
    return next((marked[:at] for at in range(len(marked)) if marked[at : at + len(plain)] == plain), [])


def window_length(source: Source, tokenizer: "PreTrainedTokenizerBase", asked: int | None) -> int:
    positions = _positions(source.model)
    if asked is None:
        return min(WINDOW, tokenizer.model_max_length, positions or WINDOW)
    if positions and asked > positions:
        raise QuantplanError(f"{source.name} reads at most {positions:,} tokens at once. Lower --length to that.")
    if asked <= (special := tokenizer.num_special_tokens_to_add()):
        raise QuantplanError(f"--length {asked} leaves no room for text. Give at least {special + 1}.")
    return asked


def vocabulary_of(model: Any) -> int | None:
    """How many tokens its embedding has."""
    try:
        return getattr(model.get_input_embeddings(), "num_embeddings", None)
    except (AttributeError, NotImplementedError):  # it is not from transformers, or does not tell
        return None


def check_tokens(source: Source, batches: Iterable[Any]) -> None:
    """The model would fail on such a token with no word of why. Those that its config names may never be looked up."""
    if not (size := vocabulary_of(source.model)):
        return
    special = special_tokens(source.model.config)
    for batch in batches:
        ids = dict(read_example(batch).named_tensors(source.model)).get("input_ids", torch.empty(0))
        if beyond := sorted(set(ids[(ids >= size) | (ids < 0)].tolist()) - special):
            tokenizer = source.preprocessors.get(TOKENIZER)
            word = f" ({tokenizer.convert_ids_to_tokens(beyond[-1])!r})" if tokenizer and beyond[-1] > 0 else ""
            raise QuantplanError(
                f"The data has token {beyond[-1]}{word}, but the embedding of {source.name} has only {size:,}. "
                "Use the model's own tokenizer, call resize_token_embeddings, or leave that token out."
            )


def _positions(model: nn.Module) -> int | None:
    """A table of positions that has a padding row, as RoBERTa's does, starts counting after it."""
    config = model.config.get_text_config()  # type: ignore[union-attr, operator]
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding) and each.num_embeddings == limit]
    return limit - max((table.padding_idx + 1 for table in tables if table.padding_idx is not None), default=0)
