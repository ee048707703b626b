"""Calls in any other format, if the tokenizer declares it in a `response_template` for transformers 5 to parse."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from gaudi_spec.chat.formats.base import MALFORMED, Call, Parts, TurnLayout
from gaudi_spec.chat.formats.literals import value_of
from gaudi_spec.chat.lark import Lark
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import ChatOptions, Json
from gaudi_spec.decoding.reply import Delta, ReplyParser
from gaudi_spec.errors import require

_REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Declared:
    """A response template says how to read a call but not how to write one, so no grammar can be made from it."""

    without_tools: TurnLayout
    tokenizer: Any
    added_tokens: Collection[str]
    ends = ()
    has_calls, one_call_a_turn = True, False

    @property
    def markers(self) -> tuple[str, ...]:
        fields = self.tokenizer.response_template["fields"]
        parts = json.dumps({name: fields[name] for name in fields if name != "content"}, ensure_ascii=False)
        opening = json.dumps([value for key, value in fields.get("content", {}).items() if "open" in key])
        declared = (parts + opening).replace("\\", "")  # some are inside regular expressions
        return (*self.without_tools.markers, *(one for one in self.added_tokens if one.strip() and one in declared))

    def begun(self, prompt: str, reasoning: str, text: str) -> str | None:
        return self.without_tools.begun(prompt, reasoning, text)

    def parser(self, markers: Markers, tail: str, functions: Mapping[str, Json]) -> ReplyParser:
        if not functions:
            return self.without_tools.parser(markers, tail, functions)
        return _Parser(self.tokenizer, markers, tail, functions)

    def grammar(self, lark: Lark, tail: str, options: ChatOptions, answer: str | None) -> str | None:
        require(
            not (options.functions and (answer or options.constrains)),
            'This model\'s calls can be read but not enforced. Leave tool_choice at "auto", allow parallel calls, '
            "and give neither strict tools nor a schema for the answer.",
        )
        return self.without_tools.grammar(lark, tail, options, answer)


class _Parser:
    def __init__(self, tokenizer: Any, markers: Markers, tail: str, functions: Mapping[str, Json]) -> None:
        self._parts, self._markers = Parts(markers, functions), markers
        self._start = partial(tokenizer.get_response_parser, tools=list(functions.values()))
        self._library = self._start(prefix=tail)
        self._unshown = ""  # the text since the last that was passed on, in case it turns out a malformed call

    def feed(self, text: str, last: bool) -> Delta:
        text = self._markers.spelled(text)
        self._unshown += text
        try:
            events = self._library.feed(text) + (self._library.finalize()[1] if last else [])
        except MALFORMED:
            self._parts.add_text(self._unshown)
            events, self._unshown, self._library = [], "", self._start(prefix="")
        for event in events:
            self._take(event)
        return self._parts.take(last, any(event["field"] in _REASONING for event in events))

    def _take(self, event: Json) -> None:
        if event["field"] == "tool_calls":
            if event["type"] == "region_close":
                try:
                    for call in [self._parts.checked(one) for one in _calls(event["value"])]:
                        self._parts.add_call(call)
                except MALFORMED:
                    self._parts.add_text(self._unshown)
                self._unshown = ""
        elif event["type"] == "region_chunk":
            (self._parts.add_reasoning if event["field"] in _REASONING else self._parts.add_text)(event["text"])
            self._unshown = self._unshown.partition(event["text"])[2]


def _calls(value: Any) -> Iterator[Call]:
    for one in value if isinstance(value, list) else [value]:
        function = one.get("function", one)
        call, arguments = Call(function["name"]), function.get("arguments", {})
        call.update(value_of(arguments) if isinstance(arguments, str) else arguments)
        yield call
