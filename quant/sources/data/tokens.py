"""A model's tokenizer, and how its samples of text start and end."""

from typing import TYPE_CHECKING

from torch import nn

from analyzer import QuantplanError

from ..models.source import Source
from .samples import OWN_INPUTS, example_tensors, from_hub

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

WINDOW = 256  # tokens


def tokenizer_of(source: Source) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    def load(name: str, **options: object) -> "PreTrainedTokenizerBase":
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
        if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what a folder without its files gives
            raise FileNotFoundError("there are no tokenizer files")
        return tokenizer

    if (tokenizer := from_hub(source, "tokenizer", load)) is None:
        raise QuantplanError(f"{source.name} comes with no tokenizer. {OWN_INPUTS}")
    return tokenizer


def is_causal(source: Source) -> bool:
    """Whether it is a language model that continues the text that it is given."""
    inputs = example_tensors(source)
    return "input_ids" in inputs and "decoder_input_ids" not in inputs and getattr(source.model, "can_generate", bool)()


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


def _positions(model: nn.Module) -> int | None:
    """A table of positions that has a padding row, as RoBERTa's does, starts counting after it."""
    config = model.config.get_text_config()  # type: ignore[union-attr, operator]
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding) and each.num_embeddings == limit]
    return limit - max((table.padding_idx + 1 for table in tables if table.padding_idx is not None), default=0)
