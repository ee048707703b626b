"""Which format a model uses, derived from how its template writes a sample of two calls."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Protocol

from gaudi_spec.chat.formats import harmony
from gaudi_spec.chat.formats.base import MALFORMED, TurnLayout
from gaudi_spec.chat.formats.calls import CallBody, Calls, NamedBody, ObjectBody
from gaudi_spec.chat.formats.declared import Declared
from gaudi_spec.chat.formats.literals import RAW_QUOTE
from gaudi_spec.chat.formats.pairs import PairsBody
from gaudi_spec.chat.formats.tagged import Tagged, Thinking
from gaudi_spec.chat.formats.values import GemmaValues, PythonValues, Values
from gaudi_spec.chat.formats.wording import ID, NUMBER, TAG, lexemes, shared_start
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import Json
from gaudi_spec.chat.samples import ANSWER, ANSWERED, ASKED, KEYS, NAMES, QUESTION, RESULT, TOOLS, called
from gaudi_spec.decoding.text import any_of

_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("<|channel>", "<channel|>", "thought"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
)
_TEXT, _COUNT = "sample text", 70707
_SIMPLE = ({KEYS[0]: _TEXT, KEYS[1]: _COUNT}, {KEYS[0]: _TEXT})
_VARIED = ({KEYS[0]: "a, b: c", KEYS[1]: 2, KEYS[2]: ["d", "e"]}, {KEYS[0]: "7"})  # what a format must read back
_PYTHON_TAG, _END_OF_MESSAGE = "<|python_tag|>", "<|eom_id|>"  # Llama 3 writes these, and its template does not


class SampleRenderer(Protocol):
    def __call__(self, messages: list[Any], tools: list[Any] | None = None, *, opened: bool = True) -> str:
        """The rendered chat, or nothing if the template refuses it."""


def detect(tokenizer: Any, template: str, added_tokens: Collection[str], sample: SampleRenderer) -> TurnLayout:
    if harmony.CHANNEL in added_tokens and harmony.MESSAGE in added_tokens:
        return harmony.Harmony()
    tokens = [one for one in added_tokens if one.strip() and not one.isalnum()]
    thinking = _thinking(template, tokens)
    for count in (2, 1):
        try:
            return _Derivation(tokenizer.eos_token, thinking, tokens, sample, count).layout()
        except MALFORMED:
            continue
    declared = getattr(tokenizer, "response_template", None) or {}
    if "tool_calls" in declared.get("fields", ()):
        return Declared(Tagged(thinking, None), tokenizer, added_tokens)
    return Tagged(thinking, None)


def _thinking(template: str, tokens: Collection[str]) -> Thinking | None:
    prefixed = (Thinking(f"<{name}>", f"</{name}>") for name in re.findall(r"</?(\w+[:|]think|think:\w+)>", template))
    used = (one for one in (*prefixed, *_THINKING) if one.opening in template)
    return next(used, None) or next((one for one in _THINKING if one.closing in tokens), None)


class _Derivation:
    """Raises one of `MALFORMED` if the template's calls have no shape that `Calls` can describe."""

    def __init__(
        self, end_of_text: str | None, thinking: Thinking | None, tokens: list[str], sample: SampleRenderer, count: int
    ) -> None:
        self._thinking, self._tokens, self._sample, self._count = thinking, any_of(tokens), sample, count
        self._lexeme = re.compile(rf"{self._tokens.pattern}|{TAG}|\w+|.", re.DOTALL)
        self._has_python_tag = _PYTHON_TAG in tokens
        before_answer, _, after_answer = self._turn([ANSWERED], opened=False).partition(ANSWER)
        self._openings = (self._turn([], opened=True), before_answer)
        after_answer += self._turn([ANSWERED, ASKED], opened=False).partition(ANSWER)[2]
        self._turn_ends = {end_of_text, *(one for one in self._lexeme.findall(after_answer) if self._is_tag(one))}

    def layout(self) -> Tagged:
        calls = self._calls(*self._written(_SIMPLE))
        if any(name in calls.wording for name in NAMES):
            raise ValueError("a name is written twice")
        layout = Tagged(self._thinking, calls, tuple(dict.fromkeys(self._tokens.findall(calls.wording))))
        markers = Markers(layout.markers, dict.fromkeys(self._tokens.findall(" ".join(layout.markers)), 0))
        functions = {tool["function"]["name"]: tool["function"] for tool in TOOLS}
        text = self._written(_VARIED)[0]
        for end in calls.ends:
            text = text.partition(end)[0]
        read = layout.parser(markers, "", functions).feed(markers.seen(text), True)
        if read.text or [call.arguments for call in read.tool_calls] != list(_VARIED[: self._count]):
            raise ValueError("it does not read its own sample")
        return layout

    def _turn(self, messages: list[Json], *, opened: bool) -> str:
        """What follows the question."""
        return self._sample([ASKED, *messages], TOOLS, opened=opened).partition(QUESTION)[2].partition(QUESTION)[0]

    def _is_tag(self, lexeme: str) -> bool:
        return bool(re.fullmatch(TAG, lexeme) or self._tokens.fullmatch(lexeme))

    def _written(self, arguments: tuple[Json, ...]) -> tuple[str, str]:
        """These calls as the model would write them, and what follows them up to their first result."""
        messages = called(arguments[: self._count])
        alone, answered = self._turn(messages[:1], opened=False), self._turn(messages, opened=True)
        whole = self._lexeme.findall(alone)
        start = max((len(shared_start(whole, self._lexeme.findall(one))) for one in self._openings), default=0)
        before, name, after = alone[start:].partition(NAMES[0])
        if self._thinking:
            before = before.rpartition(self._thinking.closing)[2]
        last = after.rindex(KEYS[0])
        rest = self._lexeme.findall(after[last:])
        end = next((at for at, one in enumerate(rest) if one in self._turn_ends), len(rest))
        text = (before + name + after[:last] + "".join(rest[:end])).strip()
        return text, answered.partition(RESULT)[0].partition(text)[2]

    def _calls(self, text: str, following: str) -> Calls:
        text = re.sub(rf"(?<![\w|])(?!{_COUNT})\d\b", NUMBER, re.sub(r"call0000\d", ID, text))
        body, (begin, *between, end) = _body(text)
        if between:
            tail = shared_start(lexemes(between[0]), lexemes(end))
            middle = between[0].removeprefix(tail)
            head = "".join(reversed(lexemes(middle)[::-1][: _shared_count(begin, middle)]))
            if begin != head and not (head.strip() or tail.strip()):  # only white space lies between the calls
                head = tail = ""
            middle = between[0].removeprefix(tail).removesuffix(head)
            calls = Calls(body, begin.removesuffix(head), head, tail, middle, end.removeprefix(tail))
        else:
            calls = Calls(body, head=begin, tail=end, one_call_a_turn=True)
        if not calls.opening:  # so what follows the last tail ends the turn
            following, calls = calls.closing + following, replace(calls, closing="", tail=calls.tail.rstrip())
        first = self._tokens.match(following.strip())
        ends = (first[0],) if first and first[0] not in self._turn_ends else ()
        if not begin:
            if not isinstance(body, ObjectBody):
                raise ValueError("nothing shows where a call begins")
            tagged = self._has_python_tag
            return replace(calls, head=_PYTHON_TAG * tagged, ends=(_END_OF_MESSAGE,) * tagged, bare=True)
        if not self._is_tag(calls.marker) and not calls.marker.startswith("<"):
            raise ValueError("ordinary text could be taken for a call")
        return replace(calls, ends=ends)


def _shared_count(first: str, second: str) -> int:
    """How many lexemes both end with."""
    pairs = list(zip(reversed(lexemes(first)), reversed(lexemes(second)), strict=False))
    return next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _body(text: str) -> tuple[CallBody, list[str]]:
    """The kind of body that the sample has, with the texts before, between and after its calls."""
    name, quote = f"(?:{'|'.join(NAMES)})", f"""(?:{re.escape(RAW_QUOTE)}|["'])"""
    pairs = (
        rf"""\s*["']?{KEYS[0]}["']?\s*[:=]\s*{quote}{_TEXT}{quote}(?:,\s*["']?{KEYS[1]}["']?\s*[:=]\s*{_COUNT})?\s*"""
    )
    others = r'(?:\s*,?\s*"\w+":\s*"[^"]*"\s*,?)*?'
    whole = re.compile(rf'\{{{others}\s*"(\w+)":\s*"{name}",{others}\s*"(\w+)":\s*\{{{pairs}\}}{others}\s*\}}')
    if found := whole.search(text):
        keys = tuple(key for key in re.findall(r'"(\w+)":', found[0]) if key not in (*found.groups(), *KEYS))
        return ObjectBody(found[1], found[2], keys), whole.split(text)[::3]
    named = re.compile(rf"{name}((?:(?!{name}).)*?)([{{(]){pairs}[}})]", re.DOTALL)
    if found := named.search(text):
        values = PythonValues if found[2] == "(" else GemmaValues if RAW_QUOTE in text else Values
        return NamedBody(found[1], values), named.split(text)[::3]
    return _pairs(text)


def _pairs(text: str) -> tuple[PairsBody, list[str]]:
    pieces = re.split("|".join((*NAMES, *KEYS, _TEXT, str(_COUNT))), text)
    begin, after_name, before_string, after_string, before_other, after_other, *second = pieces
    after_value = shared_start(lexemes(after_string), lexemes(after_other)).rstrip()
    before_key = after_string.removeprefix(after_value).lstrip()
    between = after_string.removeprefix(after_value).removesuffix(before_key)
    if not (after_value and before_key and after_name.endswith(before_key)) or len(second) not in (0, 3):
        raise ValueError("not a tag for each argument")
    body = PairsBody(after_name.removesuffix(before_key), before_key, before_string, before_other, after_value, between)
    return body, [begin, *(one.removeprefix(after_value) for one in (after_other, *second[2:]))]
