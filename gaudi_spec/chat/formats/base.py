"""What the formats share."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from gaudi_spec.chat.formats.cursor import Reading, TextCursor
from gaudi_spec.chat.lark import Lark
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import ChatOptions, Json
from gaudi_spec.decoding.reply import CallPiece, Delta, ReplyParser, ToolCall, new_call_id

# What reading a call or a schema raises if it is malformed.
MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
_HELD_CHARACTERS = 64  # arguments this short are not worth streaming, which cannot be taken back if the call breaks


class TurnLayout(Protocol):
    """How the parts of a turn follow one another. `tail` is what the prompt holds of this turn already."""

    @property
    def markers(self) -> tuple[str, ...]: ...

    @property
    def ends(self) -> tuple[str, ...]:
        """The tokens that end a turn of calls, if the usual one does not."""

    @property
    def has_calls(self) -> bool: ...

    @property
    def one_call_a_turn(self) -> bool:
        """Whether the template can write only one of a message's calls."""

    def begun(self, prompt: str, reasoning: str, text: str) -> str | None:
        """The prompt with its turn begun by this reasoning, left open if there is no text. None if it has no place."""

    def parser(self, markers: Markers, tail: str, functions: Mapping[str, Json]) -> ReplyParser: ...

    def grammar(self, lark: Lark, tail: str, options: ChatOptions, answer: str | None) -> str | None:
        """An expression for the whole turn. `answer` is one for its text. Either is None if it is free."""


class Call:
    """One that is being read. Its arguments' JSON grows with it, but for the last brace."""

    def __init__(self, name: Any = None) -> None:
        self.name, self.id = name, new_call_id()
        self.keys: set[str] = set()
        self.json = "{"
        self.streamed = 0

    def key(self, key: str) -> None:
        if key in self.keys:
            raise ValueError("an argument comes twice")
        self.json += f"{', ' if self.keys else ''}{dumped(key)}: "
        self.keys.add(key)

    def value(self, value: Any) -> None:
        self.json += dumped(value)

    def quote(self) -> None:
        """Begin or end a string that comes in pieces."""
        self.json += '"'

    def piece(self, text: str) -> None:
        self.json += dumped(text)[1:-1]

    def update(self, arguments: Any) -> None:
        for key, value in arguments.items():
            self.key(key)
            self.value(value)


def dumped(value: Any) -> str:
    text = json.dumps(value, allow_nan=False, ensure_ascii=False)
    text.encode()  # or no client could be sent it
    return text


class Parts:
    """Collects a parser's output, without the white space that only separates the parts."""

    def __init__(self, markers: Markers, functions: Mapping[str, Json]) -> None:
        self.functions = functions
        self.has_text = self.in_reasoning = False
        self.call: Call | None = None  # the one to stream
        self._markers = markers
        self._has_reasoning = self._has_calls = self._follows_part = False
        self._text = self._reasoning = ""  # not yet passed on
        self._calls: list[ToolCall] = []

    def add_reasoning(self, text: str) -> None:
        self._follows_part = True
        self._reasoning += text if self._has_reasoning else text.lstrip()
        self._has_reasoning |= bool(self._reasoning)

    def continue_reasoning(self) -> None:
        """It has begun in the prompt, so white space is part of it."""
        self._has_reasoning = True

    def add_text(self, text: str) -> None:
        self.call = None
        self._text += text
        if not self.has_text and text.strip():
            self.has_text = True
            self._text = self._text.lstrip() if self._follows_part else self._text

    def checked(self, call: Call) -> ToolCall:
        if not self._offers(call):
            raise ValueError("not a call of one of the tools")
        return ToolCall(call.name, json.loads(call.json + "}"), call.id)

    def add_call(self, call: ToolCall) -> None:
        self._calls.append(call)
        self.call, self._has_calls, self._follows_part = None, True, True

    def take(self, last: bool, was_reasoning: bool) -> Delta:
        reasoning, text, calls = self._reasoning.rstrip(), self._text, tuple(self._calls)
        if self._has_calls or (self.functions and not last) or (self._follows_part and not self.has_text):
            text = text.rstrip()
        self._reasoning, self._text, self._calls = self._reasoning[len(reasoning) :], self._text[len(text) :], []
        spelled = self._markers.spelled
        return Delta(spelled(text), spelled(reasoning), calls, was_reasoning or self.in_reasoning, self._piece())

    def _piece(self) -> CallPiece | None:
        call = self.call
        if not (call and self._offers(call) and len(call.json) > max(call.streamed, _HELD_CHARACTERS)):
            return None
        piece, call.streamed = call.json[call.streamed :], len(call.json)
        return CallPiece(call.id, call.name, piece)

    def _offers(self, call: Call) -> bool:
        return isinstance(call.name, str) and call.name in self.functions


class Reader:
    """The `ReplyParser` of a reading that goes through a whole turn."""

    def __init__(
        self, markers: Markers, functions: Mapping[str, Json], read: Callable[[TextCursor, Parts], Reading[None]]
    ) -> None:
        self._cursor, self._parts = TextCursor(markers), Parts(markers, functions)
        self._reading = read(self._cursor, self._parts)

    def feed(self, text: str, last: bool) -> Delta:
        was_reasoning = self._parts.in_reasoning
        self._cursor.feed(text, last)
        next(self._reading, None)
        return self._parts.take(last, was_reasoning)
