"""From the records of a file or dataset to prompts, with an account in the log of all that is left out."""

from __future__ import annotations

import json
import logging
from collections import Counter
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

from gaudi_spec.apis.batch import ENVELOPES, BatchLine, split_line
from gaudi_spec.chat.messages import join_parts
from gaudi_spec.errors import InputError, require
from gaudi_spec.workloads import fields
from gaudi_spec.workloads.fields import FieldLayout, as_text, find_layout, may_belong
from gaudi_spec.workloads.messages import Message, alternating, is_conversation, is_texts, read_messages
from gaudi_spec.workloads.prompt_set import InputRow, Prompt
from gaudi_spec.workloads.rules import Rules
from gaudi_spec.workloads.template import Template

logger = logging.getLogger(__name__)

# What a plain record may ask for beside its prompt. The second kind could be data too, such as a weather report's
# temperature, so they count only in a chat or beside one of the first.
_SURE_SETTINGS = ("tools", "response_format", "max_tokens", "max_completion_tokens", "chat_template_kwargs")
_OTHER_SETTINGS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_sequences", "n", "logit_bias", "tool_choice"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "parallel_tool_calls", "reasoning_effort"),
)
_NAMES_KEPT = 100  # for the log; a file may have new ones in every record
_NAME_THEM = "Mend it, or name the prompt's fields with --column_name."
_ANSWERS = "Conversations whose last message is the assistant's, which is left out as the reference answer"
_LATER_TURNS = "Records whose later turns are left out, since they follow on from answers"


class BadRecord(NamedTuple):
    """A line that cannot be parsed."""

    error: str
    fields: dict[str, str]  # its id, if that can be made out


class RecordReader:
    """Logs its account when its `with` block ends."""

    def __init__(self, column: str | None, template: Template | None = None, rules: Rules = Rules.CURRENT) -> None:
        self._column, self._template, self._rules = column, template, rules
        self._ids: set[str] = set()  # of a provider's lines
        self._names: list[str] = []  # of the latest record,
        self._layout: FieldLayout | None = None  # and its layout
        self._used: dict[str, None] = {}
        self._applied: dict[str, None] = {}
        self._left_out: dict[str, None] = {}
        self._shortened: Counter[str] = Counter()

    def __enter__(self) -> RecordReader:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self._report()

    def row(self, record: Any, where: str) -> InputRow:
        """A record that cannot be read keeps its place, as an error."""
        if isinstance(record, BadRecord):
            return InputRow(fields=record.fields, error=record.error)
        own = record if isinstance(record, dict) else {"prompt": record}
        asks = self._column is None and self._rules == Rules.CURRENT
        if asks and not fields.candidates(own) and (split := split_line(own)):
            line, own = split
            return InputRow("", own, line, self._repeated_id(own, where))
        try:
            prompt = self.prompt(record, where)
        except InputError as error:
            return InputRow(fields=own, error=str(error))
        if settings := _settings(own, chat=not isinstance(prompt, str)) if asks else None:
            self._applied |= dict.fromkeys(settings)
        return InputRow(prompt, own, BatchLine(None, None, settings) if settings else None)

    def _repeated_id(self, own: dict[str, Any], where: str) -> str | None:
        given = as_text(own.get("custom_id"))
        if given and given in self._ids:
            return f"{where}, has the custom_id of an earlier line. Give each line its own."
        self._ids.add(given)
        return None

    def prompt(self, record: Any, where: str) -> Prompt:
        """A missing value becomes an empty prompt: it keeps its place, and the run records it as an error."""
        if not isinstance(record, dict):
            require(
                self._column is None, f"{where}, is not a record with fields. Drop --column_name or --prompt_template."
            )
            return self._value(record, "", where)
        record = _unwrapped(record, self._column)
        layout = self._layout_of(list(record), where)
        if self._template:
            values = [as_text(record[name]) for name in layout.parts]
            return self._template.fill(values) if any(map(str.strip, values)) else ""
        if len(layout.parts) == 1 and not layout.choices:
            prompt = self._value(record[layout.main], layout.main, where)
        else:
            parts = {name: _text(record[name], name, where) for name in layout.parts}
            choices = zip(ascii_uppercase, (_text(record[name], name, where) for name in layout.choices), strict=False)
            texts = [*parts.values(), "\n".join(f"{letter}. {text}" for letter, text in choices if text.strip())]
            prompt = "\n\n".join(filter(str.strip, texts)) if parts[layout.main] or self._column else ""
        if not prompt or layout.system is layout.history is None:
            return prompt
        # A row whose system text is empty is a chat too, or the rows of one file would be read in two ways.
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = "" if layout.system is None else _text(record[layout.system], layout.system, where)
        opening = [{"role": "system", "content": system}] if system.strip() else []
        history = [] if layout.history is None else _history(record[layout.history], where)
        return [*(opening if opening != chat[:1] else ()), *history, *chat]

    def _layout_of(self, names: list[str], where: str) -> FieldLayout:
        if self._layout and names == self._names:
            return self._layout
        if self._template or self._rules == Rules.ONE_FIELD:
            wanted = self._template.names if self._template else [self._column]
            parts = tuple(fields.choose_field(names, one, f"{where},") for one in wanted)
            layout = FieldLayout(parts[0], parts)
        else:
            layout = find_layout(names, self._column, f"{where},")
        # A file may mix "prompt" and "messages", but a row that lost its prompt must not offer its "text".
        if self._layout and fields.rank(layout.main, self._column) == fields.UNSURE:
            require(
                fields.rank(layout.main, self._layout.main) == 0,
                f"{where}, has no field {self._layout.main!r}, as the rows before it do. Add it, or remove the row.",
            )
        self._used |= dict.fromkeys(layout.names if len(self._used) < _NAMES_KEPT else ())
        for name in names:
            if name not in layout.names and (len(self._left_out) < _NAMES_KEPT or may_belong(name)):
                self._left_out[name] = None
        self._names, self._layout = names, layout
        return layout

    def _value(self, value: Any, field: str, where: str) -> Prompt:
        if value is None or value == [] or isinstance(value, str):
            return value or ""
        name = fields.plain_name(field)
        if is_conversation(value) and self._rules == Rules.ONE_FIELD:  # which also sorted the arguments of calls
            return list(json.loads(json.dumps(read_messages(value, where, aliases=False), sort_keys=True, default=str)))
        if is_conversation(value):
            return self._unanswered(read_messages(value, where))
        if name == "turns" and isinstance(value, list):  # MT-Bench's texts, or Arena-Hard's records
            first = value[0].get("content") if isinstance(value[0], dict) else value[0]
            if isinstance(first, str):
                self._shortened[_LATER_TURNS] += len(value) > 1
                return first
        if name in ("conversation", "conversations", "data") and is_texts(value):  # LIMA, UltraChat
            return self._unanswered(alternating(value))
        raise InputError(
            f"{where}: a prompt is a text, or a list of messages with a role and a content, "
            f"not {_excerpt(value)}. Mend it, or choose another field with --column_name."
        )

    def _unanswered(self, messages: list[Message]) -> Prompt:
        self._shortened[_ANSWERS] += messages[-1]["role"] == "assistant"
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return messages or ""

    def _report(self) -> None:
        if self._used:
            several = " --column_name picks one alone." if len(self._used) > 1 and not self._column else ""
            logger.info("The prompts are made of %s.%s", fields.listing(self._used), several)
        if self._applied:
            logger.info(
                "Each record's own %s apply to it, unless --column_name is given.", fields.listing(self._applied)
            )
        left_out = [name for name in self._left_out if name and name not in self._applied]
        if others := [name for name in left_out if not may_belong(name)]:
            logger.info("Not part of the prompts: %s.", fields.listing(others))
        if suspects := list(filter(may_belong, left_out)):
            logger.warning(
                "Left out of the prompts: %s. To choose or join fields, name them, as in --column_name first+second.",
                fields.listing(suspects),
            )
        for reason, count in (+self._shortened).items():
            logger.info("%s: %d.", reason, count)


def has_known_layout(record: dict[str, Any]) -> bool:
    return bool(fields.candidates(_unwrapped(record, None)))


def _settings(record: dict[str, Any], *, chat: bool) -> dict[str, Any]:
    given = {name: record[name] for name in (*_SURE_SETTINGS, *_OTHER_SETTINGS) if record.get(name) not in (None, "")}
    tools = given.pop("tools", None)
    if isinstance(tools, str):  # as tables and ShareGPT hold them
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):
        bare = all("type" not in tool and "input_schema" not in tool for tool in tools)
        given["tools"] = [{"type": "function", "function": tool} for tool in tools] if bare else tools
    # A table's cells are all text, and none of them is taken for a number.
    worded = ("stop", "tool_choice", "reasoning_effort")
    given = {name: value for name, value in given.items() if name in worded or not isinstance(value, str)}
    return given if chat or not given.keys().isdisjoint(_SURE_SETTINGS) else {}


def _unwrapped(record: dict[str, Any], column: str | None) -> dict[str, Any]:
    """The record with its prompt's field at the top, under a name that tells what it is."""
    if column is None and record.keys() == {"id", "data"} and is_texts(record["data"]):  # UltraChat
        return {"id": record["id"], "conversation": record["data"]}
    envelope = next((name for name in ENVELOPES if isinstance(record.get(name), dict)), None)
    if envelope is None or fields.candidates(record, column):
        return record
    return {name: value for name, value in record.items() if name != envelope} | record[envelope]


def _text(value: Any, field: str, where: str) -> str:
    if fields.plain_name(field) in ("choices", "options") and (choices := _choices(value)):
        return "\n".join(f"{label}. {text}" for label, text in choices)
    value = join_parts(value.get("parts", value) if isinstance(value, dict) else value)
    if is_texts(value):  # the paragraphs of a context
        return "\n\n".join(value)
    if not isinstance(value, str | int | float | None):
        raise InputError(f"{where}: {field!r} is not a text, but {_excerpt(value)}. {_NAME_THEM}")
    return "" if value is None else str(value)


def _choices(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict) and is_texts(value.get("text")) and is_texts(value.get("label")):  # ARC
        return list(zip(value["label"], value["text"], strict=False))
    if isinstance(value, dict) and is_texts(list(value.values())):  # by their letters
        return list(value.items())
    plain = isinstance(value, list) and all(isinstance(item, str | int | float) for item in value)
    return list(zip(ascii_uppercase, value, strict=False)) if plain and len(value) <= len(ascii_uppercase) else []


def _history(value: Any, where: str) -> list[Message]:
    if is_conversation(value):
        return read_messages(value, where)
    if value and not (isinstance(value, list) and all(is_texts(pair) and len(pair) == 2 for pair in value)):
        raise InputError(f"{where}: a history is a list of [question, answer], not {_excerpt(value)}. {_NAME_THEM}")
    return alternating([text for pair in value or () for text in pair])


def _excerpt(value: Any) -> str:
    return json.dumps(value, default=str)[:60]
