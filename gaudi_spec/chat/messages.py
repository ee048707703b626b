"""Messages as clients send them, put into the one shape that chat templates expect."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from gaudi_spec.chat.options import Json
from gaudi_spec.errors import require

_REASONING = ("reasoning_content", "reasoning", "thinking")
_MEDIA = ("image", "audio", "video", "file", "document")


def join_parts(content: Any) -> Any:
    """A message's content as text, if it came as a list of text parts in OpenAI's format."""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "\n".join(part["text"] for part in content)
    return content


def read_messages(given: Sequence[Any]) -> list[Json]:
    """Copies in which content is text, a call's arguments are a dict, and a result has its tool's name."""
    messages = [_message(one) for one in given]
    names: dict[str, str] = {}
    for message in messages:
        names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
    return messages


def one_system_message(messages: list[Json]) -> list[Json]:
    """For templates that take no more: those that open the chat are joined."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(opening) < 2:
        return messages
    return [opening[0] | {"content": "\n\n".join(str(one["content"]) for one in opening)}, *messages[len(opening) :]]


def one_call_a_turn(messages: list[Json]) -> list[Json]:
    """For templates that take no more: each call gets a turn of its own, followed by its result."""
    turns: list[Json] = []
    waiting: list[Json] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            answered = message.get("tool_call_id")
            turns += [waiting.pop(ids.index(answered) if answered in ids else 0), message]
            continue
        turns += waiting
        first, *others = message.get("tool_calls") or [None]
        waiting = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in others]
        if others:
            waiting.insert(0, message | {"tool_calls": [first]})
        else:
            turns.append(message)
    return turns + waiting


def _message(given: Any) -> Json:
    require(
        isinstance(given, Mapping) and isinstance(given.get("role"), str),
        'Each chat message needs a "role" and a "content".',
    )
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":  # OpenAI's newer name, which few templates know
        message["role"] = "system"
    require("content" in message or message["role"] != "user", 'Each chat message needs a "role" and a "content".')
    message["content"] = _content(message.get("content", ""), message["role"])
    if reasoning := next(filter(None, map(message.get, _REASONING)), None):
        require(isinstance(reasoning, str), "A message's reasoning must be a text.")
        message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):  # templates ask whether the key is there
        require(isinstance(calls, list | tuple), "A message's tool_calls must be a list.")
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _content(content: Any, role: str) -> Any:
    content = join_parts(content)
    for part in content if isinstance(content, list) else ():
        label = str(part.get("type", list(part))) if isinstance(part, Mapping) else ""
        kind = next((kind for kind in _MEDIA if kind in label), None)
        require(
            not kind,
            f'This message has a part of the type {kind}, and only those with a "text" can be read, '
            "even by a multimodal model. Leave it out.",
        )
    if role == "tool" and not isinstance(content, str):
        return json.dumps(content, ensure_ascii=False, default=str)
    require(
        not isinstance(content, list),
        'Of a message\'s parts, only those with a "text" can be read. Leave out the others.',
    )
    return content


def _call(given: Any) -> Json:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    require(
        isinstance(function, Mapping) and isinstance(function.get("name"), str),
        'Each of tool_calls needs a "function" with a "name" and "arguments".',
    )
    assert function is not None
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    require(
        isinstance(arguments, Mapping), f"The arguments of the call of {function['name']:.128} must be a JSON object."
    )
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call if given.get("id") is None else {"id": given["id"], **call}
