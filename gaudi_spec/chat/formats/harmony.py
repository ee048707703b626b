"""gpt-oss's format, harmony: a turn is several messages, each with a header that names its channel and recipient."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial

from gaudi_spec.chat.formats.base import MALFORMED, Call, Parts, Reader
from gaudi_spec.chat.formats.cursor import END as END_OF_ANSWER
from gaudi_spec.chat.formats.cursor import GAP, HERE, Reading, TextCursor
from gaudi_spec.chat.formats.literals import read_arguments
from gaudi_spec.chat.formats.schemas import Arguments
from gaudi_spec.chat.formats.values import Values
from gaudi_spec.chat.lark import TEXT, Lark, either, quoted
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import TOOL_NAME, ChatOptions, Json

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN, _CALL, _RETURN = "<|constrain|>", "<|call|>", "<|return|>"
_NEXT = f"{START}assistant"
_ANALYSIS, _FINAL = f"{CHANNEL}analysis", f"{CHANNEL}final"
_CLOSINGS = (END, _CALL, _RETURN)
EFFORTS = ("low", "medium", "high")  # the template writes any other too, but the model does not know it


class Harmony:
    markers = (START, CHANNEL, MESSAGE, END, _CONSTRAIN, _CALL, _RETURN)
    ends = (_CALL, _RETURN)
    has_calls = one_call_a_turn = True

    def parser(self, markers: Markers, tail: str, functions: Mapping[str, Json]) -> Reader:
        return Reader(markers, functions, partial(_read, tail))

    def begun(self, prompt: str, reasoning: str, text: str) -> str:
        return f"{prompt}{_ANALYSIS}{MESSAGE}{reasoning}" + (text and f"{END}{_NEXT}{_FINAL}{MESSAGE}{text}")

    def grammar(self, lark: Lark, tail: str, options: ChatOptions, answer: str | None) -> str:
        def aside(channel: str) -> str:
            body = lark.reasoning(END, options.reasoning_budget if channel == "analysis" else None)
            return f"({lark.literal(CHANNEL + channel + MESSAGE)} {body} {lark.literal(_NEXT)})?"

        calls = (
            either(*(_call(lark, Arguments(one)) for one in options.functions.values())) if options.functions else ""
        )
        thought = aside("analysis")
        if tail.rpartition(START)[2].startswith(f"assistant{_ANALYSIS}"):  # the reasoning is being continued
            thought = f"{lark.reasoning(END, options.reasoning_budget)} {lark.literal(_NEXT)}"
        elif not tail.endswith(_NEXT):  # the final message is being continued
            return f"{lark.literal(END + _NEXT)} {calls}" if options.must_call else answer or TEXT
        if options.must_call:
            return f"{thought} {calls}"
        final = f"{lark.literal(f'{CHANNEL}final{MESSAGE}')} {answer or TEXT}"
        preamble = aside("commentary") if calls and not answer else ""
        return f"{thought} {preamble} {either(final, calls)}"


def fit_message(message: Json) -> Json:
    """The template reads reasoning under another key, and has one place for all that comes before a call."""
    if "reasoning_content" not in message:
        return message
    if "tool_calls" not in message:
        return message | {"thinking": message["reasoning_content"]}
    thinking = "\n\n".join(filter(None, (message["reasoning_content"], message["content"])))
    return message | {"content": "", "thinking": thinking}


def _call(lark: Lark, arguments: Arguments) -> str:
    """The model puts the recipient after the channel, and the template before it."""
    to, channel = f" to=functions.{arguments.name}", f"{CHANNEL}commentary"
    header = either(
        f"{lark.literal(channel)} {lark.stepwise(' to=functions.')} {quoted(arguments.name)}",
        lark.literal(to + channel),
    )
    kind = either(lark.stepwise(f" {_CONSTRAIN}json"), lark.stepwise(" json"))
    return lark.rule(f"{header} {kind}? {lark.literal(MESSAGE)} {Values(lark, arguments).arguments()}")


def _read(tail: str, cursor: TextCursor, parts: Parts) -> Reading[None]:
    def until(markers: tuple[str, ...], sink: Callable[[str], object]) -> Reading[str]:
        seen = list(map(cursor.markers.seen, markers))
        match = yield from cursor.scan("".join(one[0] for one in seen), list(map(re.escape, seen)), sink)
        return cursor.markers.spelled(match[0]) if match else ""

    begun: set[bool] = set()  # reasoning, or text
    header = None if tail.endswith(_NEXT) else tail.rpartition(START)[2].partition(MESSAGE)[0].replace("to=", "")
    if header and _ANALYSIS in header:
        parts.continue_reasoning()
    while cursor.text[cursor.at :] != END_OF_ANSWER:
        start = cursor.at
        if header is None:
            marker = yield from until((MESSAGE, *_CLOSINGS), lambda _: None)
            header = cursor.markers.spelled(cursor.since(start))
            if marker != MESSAGE:
                if "to=" in header or not (CHANNEL in header or START in header):  # it was no header
                    parts.add_text(header if "to=" in header else header.removesuffix(marker))
                header = None
                continue
        if "to=" in header:
            yield from _read_call(header, start, cursor, parts, partial(until, _CLOSINGS))
        else:
            parts.in_reasoning = _ANALYSIS in header
            add = parts.add_reasoning if parts.in_reasoning else parts.add_text
            add("\n\n" * (parts.in_reasoning in begun))  # two messages of one kind make two paragraphs
            begun.add(parts.in_reasoning)
            while (marker := (yield from until(Harmony.markers, add))) in (MESSAGE, _CONSTRAIN):
                pass
            cursor.at -= len(cursor.markers.seen(marker)) if marker in (START, CHANNEL) else 0
            parts.in_reasoning = False
        header = None


def _read_call(
    header: str,
    start: int,
    cursor: TextCursor,
    parts: Parts,
    to_its_end: Callable[[Callable[[str], object]], Reading[str]],
) -> Reading[None]:
    name = re.search(rf"to=functions\.({TOOL_NAME})", header)
    parts.call = call = Call(name and name[1])
    closings, openings = (
        "|".join(re.escape(cursor.markers.seen(one)) for one in group) for group in (_CLOSINGS, (START, CHANNEL))
    )
    try:
        yield from read_arguments(cursor, call)
        yield from cursor.need(f"{GAP}(?:{closings})", f"{GAP}{HERE}(?:{openings}|{END_OF_ANSWER})")
        parts.add_call(parts.checked(call))
    except MALFORMED:
        parts.call = None
        yield from to_its_end(lambda _: None)
        parts.add_text(cursor.since(start))
