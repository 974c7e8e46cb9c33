"""Calibration text that a language model writes itself. It spans what the model knows, not one file's subject."""

import copy
from collections.abc import Iterator
from itertools import chain, cycle, islice
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from analyzer import QuantplanError
from analyzer.errors import brief, raise_if_out_of_memory

from ...execution.digests import digest
from ...outputs.staging import replacing
from ...progress import Progress, Tell, silent
from ..models.preprocessors import tokenizer_of
from ..models.source import Source
from .generating import runnable
from .samples import batches_like, check_count, is_causal, lacking
from .text_forms import Form, Script, chat_form, plain_form
from .tokens import token_sample, vocabulary_of, window_length

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_TOP_P = 0.98
_TOKENS_TRIED = 2000  # as first words
_TOKENS_PER_TEXT = 128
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
    """Batches like those of `read_batches`. Each sample is a few short texts, or chats, that the model continues.

    The text is kept in the folder `cache`, under a name that `model_digest` goes into.
    """
    check_count(samples)
    tokenizer, length = _tokenizer_and_length(source, length)
    generator, form = torch.Generator().manual_seed(seed), _form(tokenizer, length, tell)
    words = _first_words(tokenizer, _known_tokens(source, tokenizer), generator)
    path = (
        cache and cache / f"text-{digest([model_digest, f'{samples} {length} {seed} {form[:3]} {words}'])}.safetensors"
    )
    if path and (ids := _kept(path, (samples, length))) is not None:
        tell(f"Using the text that {source.name} wrote before: {samples} samples of {length} tokens.")
    else:
        tell(f"{source.name} is writing its own text: {samples} samples of {length} tokens.")
        with runnable(source, device) as model:
            ids = _written(model, form, cycle(words), samples, length, generator)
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


def _form(tokenizer: "PreTrainedTokenizerBase", length: int, tell: Tell) -> Form:
    if not tokenizer.chat_template:
        return plain_form(tokenizer)
    try:
        form = chat_form(tokenizer)
    except QuantplanError as error:
        cause = brief(error.__cause__) if error.__cause__ else error
        tell(f"The model's own text is plain, as its chat template is of no use ({cause}).")
        return plain_form(tokenizer)
    if 2 * len(form.opening + form.to_answer) > length:
        tell(f"The model's own text is plain, as its chat template would fill most of {length} tokens.")
        return plain_form(tokenizer)
    return form


def _first_words(tokenizer: "PreTrainedTokenizerBase", known: int, generator: torch.Generator) -> list[int]:
    """In a random order. Rare words lead the model to more subjects than common ones."""
    marks = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    ordinary = [token for token in sorted(tokenizer.get_vocab().values()) if token not in marks and token < known]
    drawn = [ordinary[at] for at in torch.randperm(len(ordinary), generator=generator)[:_TOKENS_TRIED].tolist()]
    return [token for token in drawn if tokenizer.decode([token]).strip().isidentifier()] or drawn


def _written(
    model: "PreTrainedModel", form: Form, words: Iterator[int], samples: int, length: int, generator: torch.Generator
) -> Tensor:
    """Many short texts at once take fewer steps than long ones, and each step has less to look back on."""
    room = max(length - len(form.opening), 1)
    in_a_sample = ceil(room / _TOKENS_PER_TEXT)
    size, count = ceil(room / in_a_sample), samples * in_a_sample
    prompts = torch.tensor([[*form.opening, word] for word in islice(words, count)])
    parts = prompts.chunk(ceil(count * (len(form.opening) + size) / _TOKENS_PER_BATCH))
    with Progress("Writing text", count * (size - 1)) as progress:
        continued = [_continued(model, part, size - 1, form, words, generator, progress) for part in parts]
    texts = torch.cat(continued)[:, len(form.opening) :].view(samples, in_a_sample, size).tolist()
    joined = [[*form.opening, *first, *chain(*(form.to_next + each for each in others))] for first, *others in texts]
    return torch.tensor([tokens[:length] for tokens in joined])


def _continued(
    model: "PreTrainedModel",
    prompts: Tensor,
    new_tokens: int,
    form: Form,
    words: Iterator[int],
    generator: torch.Generator,
    progress: Progress,
) -> Tensor:
    """An end token does not end a text: what follows it is the start of another."""
    from transformers import GenerationConfig

    if not new_tokens:
        return prompts
    scripts = [Script(form, words) for _ in prompts]

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        progress.advance(len(prompts))
        drawn = nucleus_sample(logits, generator)[:, 0].tolist()
        tokens = [[script.next_token(token)] for script, token in zip(scripts, drawn, strict=True)]
        return torch.full_like(logits, -torch.inf).scatter_(1, torch.tensor(tokens, device=logits.device), 0.0)

    # The model's own settings, such as a penalty on repetition, would bend what it writes.
    plain = copy.copy(model)
    plain.generation_config = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, use_cache=True)
    prompts = prompts.to(model.device)
    try:
        return plain.generate(prompts, attention_mask=torch.ones_like(prompts), logits_processor=[draw]).cpu()
    except Exception as error:
        raise_if_out_of_memory(error)
        raise QuantplanError(f"The model failed to write its own text ({brief(error)}). Add --data.") from error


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
