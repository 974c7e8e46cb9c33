"""Calibration text that a language model writes itself. It spans what the model knows, not one file's subject."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from analyzer import QuantplanError
from analyzer.errors import brief

from ...execution.digests import digest
from ...outputs.staging import replacing
from ...progress import Tell, silent, track
from ..models.preprocessors import tokenizer_of
from ..models.source import Source
from .generating import runnable
from .samples import batches_like, check_count, is_causal, lacking
from .tokens import opening, token_sample, vocabulary_of, window_length

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_TOP_P = 0.98
_COMMON_WORDS = 1000
_TOKENS_PER_BATCH = 32 * 512  # bounds the memory of keys and values


def can_write_text(source: Source) -> bool:
    return is_causal(source) and not lacking(source, token_sample([0]))


def write_batches(
    source: Source,
    samples: int,
    *,
    length: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    cache: Path | None = None,
    model_digest: str = "",
    tell: Tell = silent,
) -> list[Any]:
    """Batches like those of `read_batches`. Each sample starts from one common word, and the model continues it.

    The text is kept in the folder `cache`, under a name that `model_digest` goes into.
    """
    check_count(samples)
    tokenizer, length = _tokenizer_and_length(source, length)
    generator = torch.Generator().manual_seed(seed)
    prompts = _prompts(tokenizer, _known_tokens(source, tokenizer), samples, generator)
    path = cache and cache / f"text-{digest([model_digest, f'{length} {seed}', prompts])}.safetensors"
    if path and (ids := _kept(path, (samples, length))) is not None:
        tell(f"Using the text that {source.name} wrote before: {samples} samples of {length} tokens.")
    else:
        tell(f"{source.name} is writing its own text: {samples} samples of {length} tokens. For yours, add --data.")
        model = runnable(source, device)
        parts = prompts.split(max(1, _TOKENS_PER_BATCH // length))
        ids = torch.cat([_continued(model, part, length, generator) for part in parts])
        if path:
            _keep(ids, path, tell)
    return batches_like(source, [token_sample(row) for row in ids.tolist()], "the model's own text")


def batch_like_own_text(source: Source, length: int | None) -> Any:
    """Of the shape that `write_batches` will give, and made at once."""
    tokenizer, length = _tokenizer_and_length(source, length)
    known = _known_tokens(source, tokenizer)
    return batches_like(source, [token_sample([index % known for index in range(length)])], "text")[0]


def _known_tokens(source: Source, tokenizer: "PreTrainedTokenizerBase") -> int:
    """A tokenizer may have been given more than the embedding has."""
    return min(len(tokenizer), vocabulary_of(source.model) or len(tokenizer))


def _tokenizer_and_length(source: Source, length: int | None) -> tuple["PreTrainedTokenizerBase", int]:
    if not can_write_text(source):
        raise QuantplanError(f"{source.name} cannot continue a text, so it cannot write its own data. Add --data.")
    try:
        tokenizer = tokenizer_of(source)
    except QuantplanError as error:
        raise QuantplanError(
            f"Without --data, the model writes text of its own, and needs its tokenizer. {error}"
        ) from error
    return tokenizer, window_length(source, tokenizer, length)


def _prompts(tokenizer: "PreTrainedTokenizerBase", known: int, count: int, generator: torch.Generator) -> Tensor:
    """Tokenizers number their pieces from the most common on."""
    special = set(tokenizer.all_special_ids)
    ordinary = [token for token in sorted(tokenizer.get_vocab().values()) if token not in special and token < known]
    words = []
    for token in ordinary:
        piece = tokenizer.decode([token]).strip()
        if piece.isalpha() and len(piece) > 2:
            words.append(token)
        if len(words) == _COMMON_WORDS:
            break
    words = words or ordinary  # a tokenizer of bytes has no words
    order, start = torch.randperm(len(words), generator=generator).tolist(), opening(tokenizer)
    return torch.tensor([[*start, words[order[index % len(words)]]] for index in range(count)])


def _continued(model: "PreTrainedModel", prompts: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """An end token does not end a sample: what follows it is the start of another text."""
    from transformers import GenerationConfig

    new_tokens = length - prompts.shape[1]
    if not new_tokens:
        return prompts
    steps = track(range(new_tokens), "Writing text")

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        next(steps)
        return torch.full_like(logits, -torch.inf).scatter_(1, nucleus_sample(logits, generator), 0.0)

    # The model's own settings, such as a penalty on repetition, would bend what it writes.
    plain = copy.copy(model)
    plain.generation_config = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, use_cache=True)
    prompts = prompts.to(model.device)
    try:
        return plain.generate(prompts, attention_mask=torch.ones_like(prompts), logits_processor=[draw]).cpu()
    except Exception as error:
        raise QuantplanError(f"The model failed to write its own text ({brief(error)}). Add --data.") from error
    finally:
        for _ in steps:  # lets the bar finish
            pass


def nucleus_sample(logits: Tensor, generator: torch.Generator, top_p: float = _TOP_P) -> Tensor:
    """One token per row, from the likeliest that together have probability `top_p`.

    A token from outside those is drawn again. That spares sorting the vocabulary, which costs as much as a small model.
    """
    probabilities = logits.float().softmax(1)
    if not probabilities.isfinite().all():
        raise ValueError("its logits are not finite")
    tokens = torch.zeros(len(logits), 1, dtype=torch.long, device=logits.device)
    undecided = torch.arange(len(logits), device=logits.device)
    while len(undecided):
        rows = probabilities[undecided]
        sums = rows.cumsum(1)
        chance = torch.rand(len(rows), 1, generator=generator).to(rows.device)
        drawn = torch.searchsorted(sums, chance * sums[:, -1:])
        tokens[undecided] = drawn
        likelier = (rows * (rows > rows.gather(1, drawn))).sum(1)
        undecided = undecided[likelier >= top_p]
    return tokens


def _kept(path: Path, shape: tuple[int, int]) -> Tensor | None:
    try:
        ids = load_file(path).get("ids")
    except (OSError, SafetensorError):  # absent or damaged, so the text is written anew
        return None
    return ids if ids is not None and ids.shape == shape else None


def _keep(ids: Tensor, path: Path, tell: Tell) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            save_file({"ids": ids}, scratch)
    except (OSError, QuantplanError) as error:
        tell(f"The text cannot be kept for the next run ({brief(error)}).")
