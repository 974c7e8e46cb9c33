"""Conversations in JSON, in the layouts that data sets use."""

import ast
import json
from typing import Any

Turn = dict[str, Any]  # its content is a list of parts, each with a type

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value", "parts")


class Chat(str):
    """The words of a conversation, with its turns kept for a chat template."""

    turns: list[Turn]

    def __new__(cls, turns: list[Turn]) -> "Chat":
        chat = super().__new__(cls, "\n".join(map(words_of, turns)))
        chat.turns = turns
        return chat


def chat_in(items: object) -> Chat | None:
    """None unless every item is a turn, as {"role": ..., "content": ...} or {"from": ..., "value": ...}."""
    if not (isinstance(items := parsed(items), list) and items and all(isinstance(item, dict) for item in items)):
        return None
    if not all(isinstance(_first(item, _ROLE_KEYS), str) for item in items):
        return None
    return Chat([_turn(without_nulls(item)) for item in items])


def turn(role: str, text: str) -> Turn:
    return {"role": role, "content": _parts(text)}


def words_of(turn: Turn) -> str:
    return "\n".join(part["text"] for part in turn["content"] if part["type"] == "text")


def parsed(value: Any) -> Any:
    """A table's cell holds a list or an object as its JSON, or from pandas, as Python writes it."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return ast.literal_eval(value.replace("}\n {", "}, {")) if value.startswith("[{'") else json.loads(value)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):  # it is text that starts with a bracket
        return value


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, and a template would take those as given."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _turn(item: dict[str, Any]) -> Turn:
    """With all else that it has, such as calls of tools or reasoning."""
    role, content = _first(item, _ROLE_KEYS), _first(item, _CONTENT_KEYS)
    others = {key: value for key, value in item.items() if key not in (*_ROLE_KEYS, *_CONTENT_KEYS)}
    if role == "function_call":
        role, content, others["tool_calls"] = "assistant", None, content
    elif "function_call" in others:
        others["tool_calls"] = others.pop("function_call")
    if calls := parsed(others.pop("tool_calls", None)):
        others["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return {**others, "role": _ROLES.get(role, role), "content": _parts(content)}


def _call(call: Any) -> dict[str, Any]:
    """transformers' templates take the arguments as an object, where OpenAI's format has a string."""
    call = call if isinstance(call, dict) else {"name": str(call)}
    outer, function = (call, call["function"]) if isinstance(call.get("function"), dict) else ({}, call)
    return {"type": "function", **outer, "function": {**function, "arguments": parsed(function.get("arguments", {}))}}


def _parts(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return [part for item in content for part in _parts(item)]
    if content is None:
        return []
    if not isinstance(content, dict):
        return [{"type": "text", "text": str(content)}]
    kind = str(content.get("type", "image" if "image" in content else "text"))
    if "image" in kind:
        return [{"type": "image", "image": _first(content, ("image", "image_url", "url", "path"))}]
    if kind.endswith("text") and isinstance(content.get("text"), str):
        return _parts(content["text"])
    # An object without a type is a tool's result.
    return [{"type": kind}] if kind in ("audio", "input_audio", "video") else _parts(json.dumps(content, default=str))


def _first(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)
