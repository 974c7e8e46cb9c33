"""A record as one conversation, and that through the model's chat template."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from analyzer import QuantplanError
from analyzer.errors import brief

from .chats import Chat, Turn, parsed, turn, without_nulls, words_of
from .columns import INSTRUCTION
from .media import Media, media_column, media_in, media_of
from .pictures import SUFFIXES
from .records import Record

_IMAGE_MARK = "<image>"


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: list[Any] | None = None
    images: Sequence[Media] = ()  # one for each part of that type


def is_conversation(record: Record) -> bool:
    is_instruction = next(iter(record.texts)).lower() == INSTRUCTION
    return is_instruction or any(isinstance(text, Chat) for text in record.texts.values())


def conversation_of(record: Record, with_images: bool) -> Conversation:
    values, turns = record.row.values, _turns(list(record.texts.values()))
    if isinstance(history := values.get("history"), list):  # earlier questions and answers, in pairs
        pairs = (pair for pair in history if isinstance(pair, list))
        turns = [
            turn(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=False)
        ] + turns
    if isinstance(system := values.get("system"), str) and system.strip() and turns[0]["role"] != "system":
        turns = [turn("system", system), *turns]
    tools = parsed(values.get("tools") or values.get("functions"))
    tools = [without_nulls(parsed(each)) for each in tools] if isinstance(tools, list) and tools else None
    if not with_images:
        return Conversation(turns, tools)
    beside = media_of(record.row, media_column(record.row, SUFFIXES))
    turns, remaining = _with_places(turns, len(beside)), iter(beside)
    images = [media_in(part["image"], record.row) or next(remaining, None) for part in _image_parts(turns)]
    if None in images:
        raise QuantplanError("A chat has a place for an image, but names none. Give its path there, or under `images`.")
    return Conversation(turns, tools, list(filter(None, images)))


def _turns(texts: list[str]) -> list[Turn]:
    """Of plain texts, the last answers those before it. Another column may hold a chat's question or answer."""
    chats = sorted(
        (text for text in texts if isinstance(text, Chat)), key=lambda chat: chat.turns[0]["role"] == "assistant"
    )
    if not chats:
        answer = [turn("assistant", texts.pop())] if len(texts) > 1 else []
        return [turn("user", "\n\n".join(texts)), *answer]
    turns = list(chats[0].turns)
    for chat in chats[1:]:
        if turns[-1]["role"] == "user":
            turns = turns + chat.turns if chat.turns[0]["role"] == "assistant" else list(chat.turns)
    said = {words_of(each).strip() for each in turns}
    for text in (text for text in texts if not isinstance(text, Chat) and text not in said):
        if turns[0]["role"] == "assistant":
            turns.insert(0, turn("user", text))
        elif turns[-1]["role"] == "user":
            turns.append(turn("assistant", text))
    return turns


def _image_parts(turns: list[Turn]) -> list[dict[str, Any]]:
    return [part for each in turns for part in each["content"] if part["type"] == "image"]


def _with_places(turns: list[Turn], count: int) -> list[Turn]:
    """For a row's images: where its text has a mark, or else at the start of the first question."""
    if not count or _image_parts(turns):
        return turns
    place = {"type": "image", "image": None}

    def marked(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for index, text in enumerate(part["text"].split(_IMAGE_MARK)):
            if index:
                yield place
            if text.strip():
                yield {"type": "text", "text": text.strip()}

    turns = [
        each | {"content": [new for old in each["content"] if old["type"] == "text" for new in marked(old)]}
        for each in turns
    ]
    first = next((each for each in turns if each["role"] == "user"), turns[0])
    first["content"] = [place] * (count - len(_image_parts(turns))) + first["content"]
    return turns


def templated(conversation: Conversation, owner: Any) -> str:
    """`owner` is a tokenizer, whose template takes a turn's content as text, or a processor, which takes parts."""
    if hasattr(owner, "tokenizer"):
        kinds = ("text", "image") if conversation.images else ("text",)
        turns: list[Turn] = [each | {"content": _parts(each, kinds)} for each in conversation.turns]
    else:
        turns = [each | {"content": words_of(each)} for each in conversation.turns]
    try:
        try:
            return owner.apply_chat_template(turns, tools=conversation.tools, tokenize=False)
        except TypeError:  # some templates join a call's arguments to their text
            return owner.apply_chat_template(list(map(_as_text, turns)), tools=conversation.tools, tokenize=False)
    except Exception as error:
        roles = ", ".join(each["role"] for each in turns[:6])
        raise QuantplanError(
            f"The model's chat template refuses a chat with the turns {roles} ({brief(error)}). Change the data to fit."
        ) from error


def _parts(turn: Turn, kinds: Sequence[str]) -> list[dict[str, Any]]:
    parts = [part if part["type"] == "text" else {"type": part["type"]} for part in turn["content"]]
    return [part for part in parts if part["type"] in kinds] or [{"type": "text", "text": ""}]


def _as_text(turn: Turn) -> Turn:
    """With the arguments of its calls as JSON."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], default=str)}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn
