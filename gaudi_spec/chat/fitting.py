"""Fits a chat to what one template can express, so that no message is lost and no client's habits are refused."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

from gaudi_spec.chat.formats.base import MALFORMED
from gaudi_spec.chat.formats.schemas import Arguments
from gaudi_spec.chat.options import Json

_LISTED = """\
You are an assistant that can call functions. These are the tools that you have:
<tools>{tools}</tools>

To use them, reply with {form} in exactly this format, and with no other text:
{example}

Once you have the results, or if no tool is of use, answer in plain words."""
_RESULTS = "{results}\n\nUse these results to answer my question in plain words."
_SHOWN_DEPTH = 6  # of a schema whose references are written out
_EXAMPLE = {"name": "function_name", "arguments": {"parameter": "value"}}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(function: Json) -> str:
    return f"{function['name']}({', '.join(f'{key}={_json(one)}' for key, one in function['arguments'].items())})"


@dataclass(frozen=True)
class Habit:
    """How a family writes calls that its template leaves to the text of a message."""

    sign: str  # one of its tokens, or a text of its template
    opening: str
    separator: str
    closing: str
    call: Callable[[Json], str] = _json

    def write(self, functions: list[Json]) -> str:
        return self.opening + self.separator.join(map(self.call, functions)) + self.closing


SMOLLM2 = Habit("named SmolLM", "<tool_call>[", ", ", "]</tool_call>")
_HABITS = (
    Habit("<|tool_call_start|>", "<|tool_call_start|>[", ", ", "]<|tool_call_end|>", _python),  # LFM
    Habit("<function_calls>", "<function_calls>", "\n", "</function_calls>", _python),  # OLMo
    Habit("<|tool_call|>", "<|tool_call|>[", ", ", "]"),  # Granite 3
    Habit("<tool_call>", "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),  # SmolLM3
    SMOLLM2,
)


def habit_of(template: str, tokens: Collection[str]) -> Habit | None:
    """A token alone shows only the family, so the template must speak of tools too, or be one of SmolLM's."""
    tuned = "tool" in template or "function" in template or SMOLLM2.sign in template
    return next((one for one in _HABITS if tuned and (one.sign in template or one.sign in tokens)), None)


def calls_in_text(messages: list[Json], habit: Habit) -> list[Json]:
    def written(message: Json) -> Json:
        calls = habit.write([call["function"] for call in message["tool_calls"]])
        return {key: message[key] for key in message if key != "tool_calls"} | {"content": message["content"] + calls}

    return [written(message) if "tool_calls" in message else message for message in messages]


def results_from_user(messages: list[Json]) -> list[Json]:
    fitted: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = "\n".join(f"{one.get('name', 'The tool')} returned: {one['content']}" for one in group)
            fitted.append({"role": "user", "content": _RESULTS.format(results=results)})
        else:
            fitted += group
    return fitted


def tools_in_system(messages: list[Json], tools: list[Json], example: str) -> list[Json]:
    listed = example.startswith(SMOLLM2.opening)
    if listed:  # as SmolLM2 was taught
        example = f"{SMOLLM2.opening}\n{_json(_EXAMPLE)}\n{SMOLLM2.closing}"
    text = _LISTED.format(tools=_json(tools), form="a list of calls" if listed else "calls", example=example)
    if messages[0]["role"] == "system":
        return [_joined(messages[0], {"content": text}), *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_calls(messages: list[Json], change: Callable[[Json], Json]) -> list[Json]:
    return [
        one | {"tool_calls": list(map(change, one["tool_calls"]))} if "tool_calls" in one else one for one in messages
    ]


def arguments_as_text(messages: list[Json]) -> list[Json]:
    def encoded(call: Json) -> Json:
        return call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}

    return with_calls(messages, encoded)


def short_ids(messages: list[Json]) -> list[Json]:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(given: Any) -> str:
        text = str(given)
        return text if len(text) == 9 and text.isalnum() else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    messages = with_calls(messages, lambda call: call | {"id": short(call.get("id"))})
    return [
        one | {"tool_call_id": short(one.get("tool_call_id"))} if one["role"] == "tool" else one for one in messages
    ]


def one_system_message(messages: list[Json]) -> list[Json]:
    """Those that open the chat are joined."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    return [_joined(*opening), *messages[len(opening) :]] if opening else messages


def systems_from_user(messages: list[Json], *, but_opening: bool) -> list[Json]:
    """Each becomes part of the user's turn that it stands beside. It waits for the results of a call."""
    start = len(list(takewhile(lambda message: message["role"] == "system", messages))) if but_opening else 0
    fitted, waiting = messages[:start], []
    for message in [*messages[start:], {"role": None}]:
        if message["role"] == "system":
            waiting += [message | {"role": "user"}] if message["content"] else []
            continue
        if waiting and message["role"] != "tool":
            if fitted and fitted[-1]["role"] == "user":
                waiting.insert(0, fitted.pop())
            if message["role"] == "user":
                message, waiting = _joined(*waiting, message), []
            else:
                fitted.append(_joined(*waiting))
                waiting = []
        fitted.append(message)
    return fitted[:-1]


def one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Each call gets a turn of its own, followed by its result."""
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


def alternating(messages: list[Json]) -> list[Json]:
    """The user and the assistant in turn, as the strictest templates want them. A turn that is missing is empty."""
    turns: list[Json] = []
    for message in messages:
        role, last = message["role"], turns[-1] if turns else {"role": "system"}
        if role == "tool" and last["role"] != "tool" and "tool_calls" not in last:  # its call has been cut off
            role, message = "user", results_from_user([message])[0]
        if role == last["role"] and role in ("user", "assistant") and "tool_calls" not in last:
            turns[-1] = _joined(last, message)
            continue
        if role == "assistant" and last["role"] == "system":
            turns.append({"role": "user", "content": ""})
        elif role == "user" and (last["role"] == "tool" or "tool_calls" in last):
            turns.append({"role": "assistant", "content": " "})  # some templates refuse one with no content
        turns.append(message)
    return [*turns, {"role": "user", "content": ""}] if turns[-1]["role"] == "system" else turns


def plain_tool(tool: Json) -> Json:
    """For templates that write a schema in their own words, and know only its simplest form."""
    function = {"description": ""} | tool["function"]
    try:
        arguments = Arguments(function)
        objects = list(arguments.objects())
        properties = {name: part for one in objects for name, part in one.get("properties", {}).items()}
        required = [name for name in properties if all(name in one.get("required", ()) for one in objects)]
        parameters = _plain_schema(arguments, {"properties": properties, "required": required}, 0)
    except MALFORMED:
        return tool
    del parameters["description"]
    return tool | {"function": function | {"parameters": parameters}}


def _plain_schema(arguments: Arguments, schema: Any, depth: int) -> Json:
    """One type, a description, and no references. What that leaves out goes into the description."""
    given = schema if isinstance(schema, dict) else {}
    choices = list(arguments.alternatives(given))
    choices = [one for one in choices if one["type"] != "null"] or choices or [{"type": "null"}]
    first, kinds = choices[0], list(dict.fromkeys(one["type"] for one in choices))
    notes = [str(given.get("description", first.get("description", "")))]
    plain: Json = {"type": kinds[0]}
    if all("const" in one for one in choices) and kinds == ["string"]:
        plain["enum"] = [one["const"] for one in choices]
    elif all("const" in one for one in choices):
        notes.append(f"One of {_json([one['const'] for one in choices])}.")
    elif len(choices) > 1:
        notes.append(f"Any of {_json(choices if 'anyOf' in given or 'oneOf' in given else kinds)}.")
    elif kinds == ["object"] and depth < _SHOWN_DEPTH:
        parts = first.get("properties", {}).items()
        plain["properties"] = {name: _plain_schema(arguments, part, depth + 1) for name, part in parts}
        plain["required"] = first.get("required", [])
    elif kinds == ["array"] and depth < _SHOWN_DEPTH:
        plain["items"] = _plain_schema(arguments, first.get("items"), depth + 1)
    if "default" in given:
        notes.append(f"Default: {_json(given['default'])}.")
    return plain | {"description": " ".join(filter(None, notes))}


def _joined(*messages: Json) -> Json:
    merged = {key: value for message in messages for key, value in message.items()}
    texts = {key: [str(one[key]) for one in messages if one.get(key)] for key in ("content", "reasoning_content")}
    return merged | {key: "\n\n".join(parts) for key, parts in texts.items() if parts}
