"""A turn of optional reasoning between two markers, then text with calls in it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gaudi_spec.chat.formats.base import MALFORMED, Call, Parts, Reader
from gaudi_spec.chat.formats.calls import Calls
from gaudi_spec.chat.formats.cursor import END, GAP, HERE, Reading, TextCursor
from gaudi_spec.chat.lark import TEXT, Lark, either
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import ChatOptions, Json
from gaudi_spec.decoding.reply import ToolCall

_GAP = r"/\s{1,2}/?"
_HEADER = 48  # characters of a turn that may come before its reasoning, such as the name of the role


class Thinking(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # text that follows the opening

    @property
    def start(self) -> str:
        return self.opening + self.label


@dataclass(frozen=True)
class Tagged:
    thinking: Thinking | None
    calls: Calls | None
    call_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.thinking[:2] if self.thinking else ()) + self.call_markers

    @property
    def ends(self) -> tuple[str, ...]:
        return self.calls.ends if self.calls else ()

    @property
    def has_calls(self) -> bool:
        return self.calls is not None

    @property
    def one_call_a_turn(self) -> bool:
        return self.calls is not None and self.calls.one_call_a_turn

    def begun(self, prompt: str, reasoning: str, text: str) -> str | None:
        if not (thinking := self.thinking):
            return None
        start, closing = re.escape(thinking.start), re.escape(thinking.closing)
        prompt = re.sub(rf"(?:{start}\s*(?:{closing}\s*)?|{closing}\s*)\Z", "", prompt)
        return f"{prompt}{thinking.start}\n{reasoning}" + (text and f"\n{thinking.closing}\n\n{text}")

    def parser(self, markers: Markers, tail: str, functions: Mapping[str, Json]) -> Reader:
        return Reader(
            markers, functions, partial(_read, *self._thinking_after(tail), self.calls if functions else None)
        )

    def grammar(self, lark: Lark, tail: str, options: ChatOptions, answer: str | None) -> str | None:
        rest = self._rest(lark, options, answer) if answer or options.constrains else None
        thinking, so_far = self._thinking_after(tail)
        if thinking is None:
            return rest
        thought = lark.reasoning(thinking.closing, options.reasoning_budget)
        if rest is None:  # only the reasoning is limited
            rest = f"{lark.token_but(thinking.opening)}*"
        else:
            thought += f" {_GAP}"
        return f"({lark.literal(thinking.start)} {thought})? {rest}" if so_far is None else f"{thought} {rest}"

    def _thinking_after(self, tail: str) -> tuple[Thinking | None, str | None]:
        """The reasoning that may still come, and what the prompt has of it, if it has opened it."""
        thinking = self.thinking
        if thinking is None:
            return None, None
        before, opened, so_far = tail.partition(thinking.start)
        if tail.rstrip().endswith(thinking.start):
            return thinking, ""
        if tail.rstrip().endswith(thinking.closing):
            return None, None
        if opened and len(before) <= _HEADER:
            return (None, None) if thinking.closing in so_far else (thinking, so_far)
        return thinking, None

    def _rest(self, lark: Lark, options: ChatOptions, answer: str | None) -> str:
        calls = self.calls
        if calls is None or not options.tools:
            return answer or TEXT
        free = lark.terminal(r"/\s*[^{\s](?s:.*)/") if calls.bare else lark.without(calls.marker)
        if not options.functions:
            return answer or free
        call = calls.grammar(lark, options)
        marker = calls.marker and f"({lark.literal(calls.marker)}){'?' if calls.bare else ''}"
        only_calls = f"{marker} {call}" + (f" ({_GAP} {marker} {call})*" if calls.repeats(options) else "")
        only_calls += f" {_GAP}"
        if options.must_call:
            return only_calls
        if answer or calls.bare:
            return either(only_calls, answer or free)
        after_text = f"({lark.until(calls.marker)} {call})"
        return f"{after_text}* {TEXT}" if calls.repeats(options) else either(after_text, TEXT)


def _read(
    thinking: Thinking | None, so_far: str | None, calls: Calls | None, cursor: TextCursor, parts: Parts
) -> Reading[None]:
    seen = cursor.markers.seen
    if thinking and (so_far is not None or (yield from cursor.take(GAP + re.escape(seen(thinking.start))))):
        if so_far and so_far.strip():
            parts.continue_reasoning()
        parts.in_reasoning = True
        yield from _read_reasoning(seen(thinking.closing), calls, cursor, parts)
        parts.in_reasoning = False
    if calls and calls.bare and (space := (yield from cursor.take(rf"({GAP}){HERE}\{{"))):
        parts.add_text(space[1])
        yield from _read_calls(calls, cursor, parts, cursor.at, unwrapped=False)
    starts = calls.starts(cursor.markers) if calls else {}
    while match := (yield from cursor.scan(_firsts(calls, cursor), list(starts), parts.add_text)):
        assert calls
        yield from _read_calls(calls, cursor, parts, match.start(), unwrapped=starts[match.re.pattern])


def _read_reasoning(closing: str, calls: Calls | None, cursor: TextCursor, parts: Parts) -> Reading[None]:
    """Calls in it count if the turn ends with them. Otherwise the model was only thinking of them."""
    starts, end = calls.starts(cursor.markers) if calls else {}, re.escape(closing)
    parts.add_reasoning("")
    while match := (yield from cursor.scan(closing[0] + _firsts(calls, cursor), [end, *starts], parts.add_reasoning)):
        if match[0] == closing:
            return
        assert calls
        found: list[ToolCall] = []
        following = match
        try:
            while following:
                yield from _read_list(calls, cursor, parts, starts[following.re.pattern], found.append)
                yield from cursor.take(GAP + HERE + ".")
                following = yield from cursor.take(*starts)
            yield from cursor.need(HERE + END, f"{end}{GAP}{HERE}{END}")
        except MALFORMED:
            cursor.at = match.end()
            parts.add_reasoning(match[0])
        else:
            for call in found:
                parts.add_call(call)


def _read_calls(calls: Calls, cursor: TextCursor, parts: Parts, start: int, *, unwrapped: bool) -> Reading[None]:
    """What is malformed, or calls no tool of the request, stays visible as it was written."""

    def add(call: ToolCall) -> None:
        nonlocal start
        start = cursor.at
        parts.add_call(call)

    try:
        yield from _read_list(calls, cursor, parts, unwrapped, add)
    except MALFORMED:
        parts.add_text(cursor.since(start))


def _read_list(
    calls: Calls, cursor: TextCursor, parts: Parts, unwrapped: bool, add: Callable[[ToolCall], None]
) -> Reading[None]:
    more = True
    while more:
        call = Call()
        parts.call = None if parts.in_reasoning else call
        yield from calls.read(cursor, call, parts.functions, unwrapped)
        add(parts.checked(call))
        more = yield from calls.read_on(cursor)


def _firsts(calls: Calls | None, cursor: TextCursor) -> str:
    """The characters with which calls can begin."""
    if not calls:
        return ""
    whole = calls.opening + calls.head
    return "".join(cursor.markers.seen(text.lstrip())[:1] for text in (whole, whole.removeprefix(calls.marker)))
