"""What the formats share."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from gaudi_spec.chat.lark import Lark
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import ChatOptions, Json
from gaudi_spec.decoding.reply import Delta, Parser, ToolCall

Call = tuple[Any, Any]  # a name and arguments as the model wrote them, not yet checked
JSON = json.JSONDecoder(strict=False)  # models put real new lines into strings
# What reading a call or a schema raises if it is malformed.
MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Layout(Protocol):
    """How the parts of a turn follow one another. `tail` is the end of the prompt, which may have begun a part."""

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

    def parser(self, markers: Markers, tail: str, functions: Mapping[str, Json]) -> Parser: ...

    def grammar(self, lark: Lark, tail: str, options: ChatOptions, answer: str | None) -> str | None:
        """An expression for the whole turn. `answer` is one for its text. Either is None if it is free."""


class Parts:
    """Collects a parser's output, without the white space that only separates the parts."""

    def __init__(self, markers: Markers, functions: Mapping[str, Json]) -> None:
        self.functions = functions
        self.has_text = False
        self._markers = markers
        self._has_reasoning = self._has_calls = self._follows_part = False
        self._text = self._reasoning = ""  # not yet passed on
        self._calls: list[ToolCall] = []

    def add_reasoning(self, text: str) -> None:
        self._follows_part = True
        self._reasoning += text if self._has_reasoning else text.lstrip()
        self._has_reasoning |= bool(self._reasoning)

    def add_text(self, text: str) -> None:
        self._text += text
        if not self.has_text and text.strip():
            self.has_text = True
            self._text = self._text.lstrip() if self._follows_part else self._text

    def add_calls(self, read: Callable[[], Iterable[Call]], written: str) -> None:
        """What is malformed, or calls no tool of the request, stays visible as it was written."""
        try:
            calls = [self._checked(*call) for call in read()]
        except MALFORMED:
            calls = []
        if calls:
            self._calls += calls
            self._has_calls = self._follows_part = True
        else:
            self.add_text(written)

    def take(self, last: bool, in_reasoning: bool) -> Delta:
        reasoning, text, calls = self._reasoning.rstrip(), self._text, tuple(self._calls)
        if self._has_calls or (self.functions and not last) or (self._follows_part and not self.has_text):
            text = text.rstrip()
        self._reasoning, self._text, self._calls = self._reasoning[len(reasoning) :], self._text[len(text) :], []
        return Delta(self._markers.spelled(text), self._markers.spelled(reasoning), calls, in_reasoning)

    def _checked(self, name: Any, arguments: Any) -> ToolCall:
        if isinstance(arguments, str):  # as in the API's own messages
            arguments = JSON.decode(arguments)
        if not (isinstance(name, str) and name in self.functions and isinstance(arguments, dict)):
            raise ValueError("not a call of one of the tools")
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # or no client could be sent them
        return ToolCall(name, arguments)
