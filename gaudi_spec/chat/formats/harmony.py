"""gpt-oss's format, harmony: a turn is several messages, each with a header that names its channel and recipient."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gaudi_spec.chat.formats.base import Parts
from gaudi_spec.chat.formats.schemas import Arguments
from gaudi_spec.chat.lark import TEXT, Lark, either
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import TOOL_NAME, ChatOptions, Json
from gaudi_spec.decoding.reply import Delta

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN, _CALL, _RETURN = "<|constrain|>", "<|call|>", "<|return|>"
_NEXT = f"{START}assistant"
NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # it knows three


class Harmony:
    markers = (START, CHANNEL, MESSAGE, END, _CONSTRAIN, _CALL, _RETURN)
    ends = (_CALL, _RETURN)
    has_calls = one_call_a_turn = True

    def parser(self, markers: Markers, tail: str, functions: Mapping[str, Json]) -> _Parser:
        return _Parser(markers, functions, in_header=tail.endswith(_NEXT))

    def grammar(self, lark: Lark, tail: str, options: ChatOptions, answer: str | None) -> str:
        def aside(channel: str) -> str:
            body = lark.reasoning(END, options.reasoning_budget if channel == "analysis" else None)
            return f"({lark.literal(CHANNEL + channel + MESSAGE)} {body} {lark.literal(_NEXT)})?"

        calls = (
            either(*(_call(lark, Arguments(one)) for one in options.functions.values())) if options.functions else ""
        )
        if not tail.endswith(_NEXT):  # the final message is being continued
            return f"{lark.literal(END + _NEXT)} {calls}" if options.must_call else answer or TEXT
        if options.must_call:
            return f"{aside('analysis')} {calls}"
        final = f"{lark.literal(f'{CHANNEL}final{MESSAGE}')} {answer or TEXT}"
        preamble = aside("commentary") if calls and not answer else ""
        return f"{aside('analysis')} {preamble} {either(final, calls)}"


def fit_message(message: Json) -> Json:
    """The template reads reasoning under another key, and has one place for all that comes before a call."""
    if "reasoning_content" not in message:
        return message
    if "tool_calls" not in message:
        return message | {"thinking": message["reasoning_content"]}
    thinking = "\n\n".join(filter(None, (message["reasoning_content"], message["content"])))
    return message | {"content": "", "thinking": thinking}


def fit_tool(tool: Json) -> Json:
    """The template fails on one without a description."""
    return tool | {"function": {"description": ""} | tool["function"]}


def _call(lark: Lark, arguments: Arguments) -> str:
    """The model puts the recipient after the channel, and the template before it."""
    to, channel = f" to=functions.{arguments.name}", f"{CHANNEL}commentary"
    header = either(lark.literal(channel + to), lark.literal(to + channel))
    kind = either(lark.literal(f" {_CONSTRAIN}json"), lark.literal(" json"))
    return lark.rule(f"{header} {kind}? {lark.literal(MESSAGE)} {lark.json(arguments.schema, strict=arguments.strict)}")


class _Parser:
    def __init__(self, markers: Markers, functions: Mapping[str, Json], *, in_header: bool) -> None:
        self._parts, self._markers = Parts(markers, functions), markers
        self._split = re.compile(f"([{''.join(markers.as_stand_ins.values())}])").split
        self._in_header = in_header
        self._header = self._body = ""  # a body is kept only for a call
        self._begun: set[str] = set()

    def feed(self, text: str, last: bool) -> Delta:
        was_reasoning = self._part == "reasoning"
        for at, piece in enumerate(self._split(text)):
            if at % 2:
                self._marker(self._markers.spelled(piece))
            else:
                self._text(piece)
        if last:
            self._close("")
        return self._parts.take(last, was_reasoning or self._part == "reasoning")

    @property
    def _part(self) -> str:
        if self._in_header:
            return "header"
        return "call" if "to=" in self._header else "reasoning" if f"{CHANNEL}analysis" in self._header else "text"

    def _marker(self, marker: str) -> None:
        if marker in (END, _CALL, _RETURN):
            self._close(marker)
        elif self._in_header:
            self._header += marker
            self._in_header = marker != MESSAGE
            if not self._in_header and self._part in self._begun:  # two messages of one kind make two paragraphs
                self._text("\n\n")
        elif marker in (START, CHANNEL):
            self._close("")
            self._header = marker

    def _text(self, text: str) -> None:
        if self._part == "header":
            self._header += text
        elif self._part == "call":
            self._body += text
        elif text:
            self._begun.add(self._part)
            (self._parts.add_reasoning if self._part == "reasoning" else self._parts.add_text)(text)

    def _close(self, marker: str) -> None:
        header, body = self._header, self._body
        if "to=" in header:
            name = re.search(rf"to=functions\.({TOOL_NAME})", header)
            self._parts.add_calls(lambda: [(name and name[1], body)], header + body + marker)
        elif self._in_header and CHANNEL not in header and START not in header:  # it was no header
            self._parts.add_text(header)
        self._in_header, self._header, self._body = True, "", ""
