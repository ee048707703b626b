"""A turn of optional reasoning between two markers, then text, with each call between two others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gaudi_spec.chat.formats.base import Call, Parts
from gaudi_spec.chat.lark import TEXT, Lark, either
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import ChatOptions, Json
from gaudi_spec.decoding.reply import Delta
from gaudi_spec.decoding.text import partial_match

_GAP = r"/\s{1,2}/?"


class Thinking(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # text that follows the opening


class CallFormat(ABC):
    """How one family writes a call."""

    opening: str
    closing: str  # empty if the call lasts to the end of the turn
    other_markers: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()
    bare = False  # whether an answer that starts with a brace is a call, with no marker
    one_call_a_turn = False

    @abstractmethod
    def read(self, body: str, markers: Markers, functions: Mapping[str, Json]) -> Iterable[Call]:
        """The calls between the markers. Raises `ValueError` if they are malformed."""

    @abstractmethod
    def body(self, lark: Lark, options: ChatOptions) -> str:
        """An expression for what may stand between the markers."""

    def repeats(self, options: ChatOptions) -> bool:
        """Whether the markers may come more than once."""
        return options.several_calls and not self.one_call_a_turn


@dataclass(frozen=True)
class Tagged:
    thinking: Thinking | None
    calls: CallFormat | None

    @property
    def markers(self) -> tuple[str, ...]:
        thinking, calls = self.thinking, self.calls
        return (thinking[:2] if thinking else ()) + (
            (calls.opening, calls.closing, *calls.other_markers) if calls else ()
        )

    @property
    def ends(self) -> tuple[str, ...]:
        return self.calls.ends if self.calls else ()

    @property
    def has_calls(self) -> bool:
        return self.calls is not None

    @property
    def one_call_a_turn(self) -> bool:
        return self.calls is not None and self.calls.one_call_a_turn

    def parser(self, markers: Markers, tail: str, functions: Mapping[str, Json]) -> _Parser:
        return _Parser(*self._thinking_after(tail), self.calls if functions else None, markers, functions)

    def grammar(self, lark: Lark, tail: str, options: ChatOptions, answer: str | None) -> str | None:
        rest = self._rest(lark, options, answer) if answer or options.constrains else None
        thinking, opened = self._thinking_after(tail)
        if thinking is None:
            return rest
        thought = lark.reasoning(thinking.closing, options.reasoning_budget)
        if rest is None:  # only the reasoning is limited
            rest = f"{lark.token_but(thinking.opening)}*"
        else:
            thought += f" {_GAP}"
        return (
            f"{thought} {rest}" if opened else f"({lark.literal(thinking.opening + thinking.label)} {thought})? {rest}"
        )

    def _thinking_after(self, tail: str) -> tuple[Thinking | None, bool]:
        """The reasoning that may still come, and whether the prompt has opened it."""
        if self.thinking is None or tail.rstrip().endswith(self.thinking.closing):
            return None, False
        return self.thinking, tail.rstrip().endswith(self.thinking.opening + self.thinking.label)

    def _rest(self, lark: Lark, options: ChatOptions, answer: str | None) -> str:
        calls = self.calls
        if calls is None or not options.tools:
            return answer or TEXT
        free = lark.terminal(r"/\s*[^{\s](?s:.*)/") if calls.bare else lark.without(calls.opening)
        if not options.functions:
            return answer or free
        call = lark.rule(f"{calls.body(lark, options)} {lark.literal(calls.closing)}")
        opening = f"({lark.literal(calls.opening)}){'?' if calls.bare else ''}"
        only_calls = f"{opening} {call}" + (f" ({_GAP} {opening} {call})*" if calls.repeats(options) else "")
        only_calls += f" {_GAP}"
        if options.must_call:
            return only_calls
        if answer or calls.bare:
            return either(only_calls, answer or free)
        after_text = f"({lark.until(calls.opening)} {call})"
        return f"{after_text}* {TEXT}" if calls.repeats(options) else either(after_text, TEXT)


class _Parser:
    """Each state takes what it can from the buffer, and says whether it has handed over to another."""

    def __init__(
        self,
        thinking: Thinking | None,
        opened: bool,
        calls: CallFormat | None,
        markers: Markers,
        functions: Mapping[str, Json],
    ) -> None:
        self._parts, self._markers, self._calls = Parts(markers, functions), markers, calls
        self._think_from = markers.seen(thinking.opening + thinking.label) if thinking else ""
        self._think_to = markers.seen(thinking.closing) if thinking else ""
        self._call_from, self._call_to = (
            (markers.seen(calls.opening), markers.seen(calls.closing)) if calls else ("", "")
        )
        self._state = self._reasoning if opened else self._start if thinking else self._text
        self._buffer = ""
        self._opened_with = ""

    def feed(self, text: str, last: bool) -> Delta:
        self._buffer += text
        was_reasoning = self._state == self._reasoning
        while self._state(last):
            pass
        return self._parts.take(last, was_reasoning or self._state == self._reasoning)

    def _start(self, last: bool) -> bool:
        text = self._buffer.lstrip()
        if text.startswith(self._think_from):
            self._buffer, self._state = text.removeprefix(self._think_from), self._reasoning
        elif last or not self._think_from.startswith(text):
            self._state = self._text
        return self._state != self._start

    def _reasoning(self, last: bool) -> bool:
        text, found = self._take_until(self._think_to, last)
        self._parts.add_reasoning(text)
        if found:
            self._state = self._text
        return found

    def _text(self, last: bool) -> bool:
        if self._calls and self._calls.bare and not self._parts.has_text and self._buffer.lstrip().startswith("{"):
            text = self._buffer.lstrip()
            self._parts.add_text(self._buffer.removesuffix(text))
            self._buffer, self._opened_with, self._state = text, "", self._call
            return True
        text, found = self._take_until(self._call_from, last)
        self._parts.add_text(text)
        if found:
            self._opened_with, self._state = self._call_from, self._call
        return found

    def _call(self, last: bool) -> bool:
        calls = self._calls
        assert calls is not None
        body, closing, rest = self._buffer.partition(self._call_to) if self._call_to else (self._buffer, "", "")
        if not closing and not last:
            return False
        written = self._opened_with + body + closing
        self._parts.add_calls(lambda: calls.read(body, self._markers, self._parts.functions), written)
        self._buffer, self._state = rest, self._text
        return True

    def _take_until(self, marker: str, last: bool) -> tuple[str, bool]:
        """The text that surely comes before the marker, and whether the marker followed it."""
        if marker and marker in self._buffer:
            text, _, self._buffer = self._buffer.partition(marker)
            return text, True
        cut = len(self._buffer) if last else partial_match(self._buffer, [marker])
        text, self._buffer = self._buffer[:cut], self._buffer[cut:]
        return text, False
