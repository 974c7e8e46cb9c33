"""Text and conversations, through the model's own tokenizer or processor."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from analyzer import QuantplanError
from analyzer.errors import brief, listed

from ...progress import Tell
from ..models.examples import taken_by
from ..models.preprocessors import PROCESSOR, home_of, preprocessor_of, tokenizer_of
from ..models.source import Source
from .chats import Chat, turn
from .columns import describe_choice
from .conversations import Conversation, conversation_of, is_conversation, templated
from .media import Media
from .pictures import FAULTS, Span, as_image, pixels_of, span_of
from .plain_text import lines_in, windows_in
from .records import Record, records_of
from .rows import Row
from .samples import Sample, is_causal, reads_images_too, spread
from .tokens import is_opened, plain_ids, token_sample, whole_characters, window_length

_OF_A_LONE_IMAGE = "Describe this image."


class TextReader:
    def __init__(self, source: Source, samples: int, length: int | None, tell: Tell) -> None:
        self._source, self._count, self._tell = source, samples, tell
        self._tokenizer, self._is_causal = tokenizer_of(source), is_causal(source)
        self._length = window_length(source, self._tokenizer, length)

    def plain(self, paths: Sequence[Path]) -> list[Sample]:
        if self._is_causal:
            return list(map(token_sample, windows_in(paths, self._count, self._tokenizer, self._length, self._tell)))
        return self._for_an_encoder([[line] for line in lines_in(paths, self._count, self._tell)])

    def table(self, rows: Sequence[Row], columns: Sequence[str], origin: object) -> list[Sample]:
        if not columns and (tokenized := [row for row in rows if _holds_tokens(row)]):
            self._tell(f"Reading the tokens in column 'input_ids' of {origin}. For text, add --column.")
            return [self._ready(row) for row in spread(tokenized, self._count)]
        records, names = records_of(rows, columns)
        if records and not columns:
            self._tell(describe_choice(names, origin))
        if records and (empty := len(rows) - len(records)) > len(rows) / 10:
            self._tell(f"{empty / len(rows):.0%} of the rows have no text there, and were passed over.")
        return self._records(spread(records, self._count), are_named=bool(columns))

    def lone_images(self, images: Sequence[Media]) -> list[Sample]:
        """For a language model that reads images too."""
        self._tell(
            f"Each image is given with the question {_OF_A_LONE_IMAGE!r} For your own, give chats that name them."
        )
        question = turn("user", _OF_A_LONE_IMAGE)
        question["content"].insert(0, {"type": "image"})
        return self._conversations([Conversation([question], None, [each]) for each in spread(images, self._count)])

    def _records(self, records: Sequence[Record], are_named: bool) -> list[Sample]:
        sees = reads_images_too(self._source)
        conversations = [conversation_of(record, with_images=sees) for record in records]
        kinds = {part["type"] for each in conversations for turn in each.turns for part in turn["content"]}
        if unread := kinds - {"text", "image" if sees else ""}:
            self._tell(f"The chats' parts of type {listed(sorted(unread))} were passed over.")
        is_chat = any(map(is_conversation, records)) and self._template_owner().chat_template
        if is_chat or any(each.images for each in conversations):
            return self._conversations(conversations)
        if self._is_causal:
            if any(isinstance(text, Chat) for each in records for text in each.texts.values()):
                name = self._source.name
                self._tell(f"{name} has no chat template, so the turns of each chat were joined as plain text.")
            return [self._encoded(list(record.texts.values())) for record in records]
        texts = [_one_of_each(record, number) for number, record in enumerate(records)]
        is_embedder = getattr(self._source.model, "base_model", None) is self._source.model
        if is_embedder and not are_named:  # it reads each side alone
            texts = [[each[number % len(each)]] for number, each in enumerate(texts)]
        return self._for_an_encoder(texts)

    def _for_an_encoder(self, samples: list[list[str]]) -> list[Sample]:
        is_scorer = getattr(self._source.model, "num_labels", None) == 1
        if is_scorer and samples and all(len(texts) == 1 for texts in samples):
            warnings.warn(
                f"{self._source.name} gives one score, as a reranker does, but the data gave it no pairs. "
                "If it is one, give a table, and name the query and the passage with --column.",
                stacklevel=2,
            )
        return list(map(self._encoded, samples))

    def _template_owner(self) -> Any:
        if reads_images_too(self._source) and home_of(self._source, PROCESSOR):
            processor = preprocessor_of(self._source, PROCESSOR)
            return processor if getattr(processor, "chat_template", None) else self._tokenizer
        return self._tokenizer

    def _conversations(self, conversations: Sequence[Conversation]) -> list[Sample]:
        span = span_of([image for each in conversations for image in each.images], self._tell)
        owner, samples, cut = self._template_owner(), [], 0
        for each in conversations:
            if each.images:
                samples.append(self._with_images(each, owner, span))
                continue
            if not owner.chat_template:
                samples.append(self._encoded([Chat(each.turns)]))
                continue
            ids = plain_ids(self._tokenizer, templated(each, owner))  # the template writes the special tokens itself
            samples.append(token_sample(ids[: self._length]))
            cut += len(ids) > self._length
        if 2 * cut > len(samples):
            self._tell(f"{cut} of the {len(samples)} chats were cut at {self._length} tokens. For more, add --length.")
        return samples

    def _with_images(self, conversation: Conversation, owner: Any, span: Span | None) -> Sample:
        """An image's tokens cannot be cut, so the length counts those after the last image."""
        processor = preprocessor_of(self._source, PROCESSOR)
        images = [_image(each, span) for each in conversation.images]
        try:
            words = f"{processor.image_token * len(images)}{Chat(conversation.turns)}"
            text = templated(conversation, owner) if owner is processor else words
            opens = not is_opened(self._tokenizer, text)
            made = processor(text=[text], images=[images], add_special_tokens=opens, return_tensors="pt")
            ids = made["input_ids"]
            marks = getattr(self._source.model.config, "image_token_id", None) or processor.image_token_id
            end = int((ids[0] == marks).nonzero().max())
        except QuantplanError:
            raise
        except Exception as error:
            raise QuantplanError(
                f"The processor of {self._source.name} fails on a chat with {conversation.images[0].name} "
                f"({brief(error)}). Give text alone, or ready inputs by file.py:factory."
            ) from error
        inputs = taken_by(self._source.model, made).items()
        return {name: x[:, : end + 1 + self._length] if x.shape[:2] == ids.shape else x for name, x in inputs}

    def _encoded(self, texts: list[str]) -> Sample:
        """An encoder takes two texts as a pair."""
        texts = ["\n".join(texts)] if self._is_causal or len(texts) == 1 else ["\n".join(texts[:-1]), texts[-1]]
        texts = list(map(whole_characters, texts))
        opens = not is_opened(self._tokenizer, texts[0])
        encoded = self._tokenizer(*texts, add_special_tokens=opens, truncation=True, max_length=self._length)
        others = {} if self._is_causal else {name: torch.tensor([row]) for name, row in encoded.items()}
        return token_sample(encoded["input_ids"]) | others

    def _ready(self, row: Row) -> Sample:
        ids: Any = row.values["input_ids"]
        alike = {key: each for key, each in row.values.items() if isinstance(each, list) and len(each) == len(ids)}
        numbers = {key: torch.tensor([each[: self._length]]) for key, each in alike.items() if _are_whole(each)}
        return token_sample(ids[: self._length]) | taken_by(self._source.model, numbers)


def _one_of_each(record: Record, number: int) -> list[str]:
    """A query may have a list of passages. Each row gives another place of its list."""
    first, *others = record.texts
    texts = [record.texts[first]]
    for name in others:
        cell = record.row.values.get(name)
        is_list = isinstance(cell, list) and all(isinstance(each, str) for each in cell)
        texts.append(cell[number % len(cell)] if is_list else record.texts[name])  # type: ignore[index, arg-type]
    return texts


def _holds_tokens(row: Row) -> bool:
    return _are_whole(row.values.get("input_ids"))


def _are_whole(numbers: object) -> bool:
    return (
        isinstance(numbers, list) and bool(numbers) and all(type(each) is int and abs(each) < 2**63 for each in numbers)
    )


def _image(file: Media, span: Span | None) -> Any:
    try:
        return as_image(pixels_of(file, span))
    except FAULTS as error:
        raise QuantplanError(
            f"Cannot read the image {file.name} ({brief(error)}). A chat's paths start at the folder of its file."
        ) from error
