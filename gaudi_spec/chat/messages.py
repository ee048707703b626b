"""Messages as clients send them, put into the one shape that chat templates expect."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gaudi_spec.chat.options import Json
from gaudi_spec.errors import require

_REASONING = ("reasoning_content", "reasoning", "thinking")
_MEDIA = ("image", "audio", "video", "file", "document")
_MEDIA_FIELDS = ("images", "videos", "audios")  # beside the content, as Ollama has them


def join_parts(content: Any) -> Any:
    """A message's content as text, if it came as a list of text parts in OpenAI's format."""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "\n".join(part["text"] for part in content)
    return content


def read_messages(given: Sequence[Any]) -> list[Json]:
    """Copies in which content is text, a call's arguments are a dict, and a result has its tool's name."""
    messages: list[Json] = []
    for one in given:
        messages.append(_message(one, follows_result=bool(messages) and messages[-1]["role"] == "tool"))
    names: dict[str, str] = {}
    for message in messages:
        names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
    return messages


def _message(given: Any, *, follows_result: bool) -> Json:
    require(
        isinstance(given, Mapping) and isinstance(given.get("role"), str),
        'Each chat message needs a "role" and a "content".',
    )
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":  # OpenAI's newer name, which few templates know
        message["role"] = "system"
    require("content" in message or message["role"] != "user", 'Each chat message needs a "role" and a "content".')
    content = message.get("content", "")
    # Agents put a tool's picture into its result, or into a user's message right behind it.
    if isinstance(content, list) and (message["role"] == "tool" or (follows_result and message["role"] == "user")):
        content = list(map(_without_media, content))
    for name in _MEDIA_FIELDS:
        require(not message.get(name), f"This message has {name}, and only text can be read. Leave them out.")
    message["content"] = _content(content, message["role"])
    if reasoning := next(filter(None, map(message.get, _REASONING)), None):
        require(isinstance(reasoning, str), "A message's reasoning must be a text.")
        message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):  # templates ask whether the key is there
        require(isinstance(calls, list | tuple), "A message's tool_calls must be a list.")
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _medium(part: Any) -> str | None:
    label = str(part.get("type", list(part))) if isinstance(part, Mapping) else ""
    return next((kind for kind in _MEDIA if kind in label), None)


def _without_media(part: Any) -> Any:
    """A refusal would end the conversation for good, as the client sends it again with every turn."""
    if isinstance(part, Mapping) and "type" in part and (kind := _medium(part)):
        return {"type": "text", "text": f"[The {kind} here was left out: you can read only text.]"}
    return part


def _content(content: Any, role: str) -> Any:
    content = join_parts(content)
    for part in content if isinstance(content, list) else ():
        kind = _medium(part)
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
    if isinstance(arguments, str):  # a call that broke off while it was streamed comes back with its error
        arguments = {"unfinished_arguments": arguments}
    require(
        isinstance(arguments, Mapping), f"The arguments of the call of {function['name']:.128} must be a JSON object."
    )
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call if given.get("id") is None else {"id": given["id"], **call}
