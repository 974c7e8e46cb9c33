"""Conversations in JSON, in the layouts that data sets use."""

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


class Chat(str):
    """The words of a conversation, with its turns kept for a chat template."""

    turns: list[dict[str, str]]

    def __new__(cls, turns: list[dict[str, str]]) -> "Chat":
        chat = super().__new__(cls, "\n".join(turn["content"] for turn in turns))
        chat.turns = turns
        return chat


def chat_in(items: list[object]) -> Chat | None:
    """None unless every item is a turn, as {"role": ..., "content": ...} or {"from": ..., "value": ...}."""
    turns = []
    for item in items:
        if not isinstance(item, dict) or not isinstance(role := item.get("role", item.get("from")), str):
            return None
        turns.append({"role": _ROLES.get(role, role), "content": _words(item.get("content", item.get("value")))})
    return Chat(turns) if turns else None


def _words(content: object) -> str:
    """Content may come in parts, of which some are pictures or calls of tools."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_words, content)))
    if isinstance(content, dict):
        return _words(content.get("text"))
    return content if isinstance(content, str) else ""
