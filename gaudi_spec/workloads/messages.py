"""Conversations as datasets spell them, turned into the messages that chat templates take."""

from __future__ import annotations

from itertools import cycle
from typing import Any

from gaudi_spec.chat.messages import join_parts
from gaudi_spec.errors import require
from gaudi_spec.workloads.fields import plain_name

Message = dict[str, Any]

_KEYS = {"from": "role", "value": "content", "parts": "content"}  # ShareGPT's and Gemini's
_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    "observation": "tool",
}


def is_conversation(value: Any) -> bool:
    """Whether this is meant as chat messages, well formed or not."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return {"role", "content"} <= _renamed(value[0]).keys()


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def read_messages(conversation: list[Any], where: str, *, aliases: bool = True) -> list[Message]:
    messages = [_message(item, where) for item in conversation]
    return [one | {"role": _ALIASES.get(one["role"], one["role"])} for one in messages] if aliases else messages


def alternating(texts: list[str]) -> list[Message]:
    """A bare list of what the user and the assistant said in turn."""
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]


def _message(item: Any, where: str) -> Message:
    message = _renamed(item) if isinstance(item, dict) else {}
    content = join_parts(message.get("content"))
    if content is None and message.get("tool_calls"):
        content = ""
    require(
        isinstance(message.get("role"), str) and isinstance(content, str),
        f"{where}: each message needs a role and a content, both as text. Leave out pictures and other parts.",
    )
    return message | {"role": plain_name(message["role"]), "content": content}


def _renamed(item: dict[str, Any]) -> Message:
    plain = {plain_name(key): value for key, value in item.items()}
    return {key if _KEYS.get(key, key) in plain else _KEYS[key]: value for key, value in plain.items()}
