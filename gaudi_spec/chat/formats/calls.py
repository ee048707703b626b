"""The shape that all formats of calls have, but for gpt-oss's. `detect` fills it in from what a template writes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from gaudi_spec.chat.formats import wording
from gaudi_spec.chat.formats.base import Call
from gaudi_spec.chat.formats.cursor import END, GAP, HERE, Reading, TextCursor
from gaudi_spec.chat.formats.literals import RAW_QUOTE, next_key, read_arguments, read_value, value_of
from gaudi_spec.chat.formats.schemas import Arguments
from gaudi_spec.chat.formats.values import COLON, COMMA, GemmaValues, Values
from gaudi_spec.chat.lark import Lark, either, quoted
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import TOOL_NAME, ChatOptions, Json

NAME = rf"{GAP}({TOOL_NAME}+){HERE}."


class CallBody(Protocol):
    """A call's name and arguments."""

    skipped: ClassVar[str]  # characters that models put around it as they like

    @property
    def wording(self) -> str:
        """All of its fixed text."""

    def read(self, cursor: TextCursor, call: Call, functions: Mapping[str, Json], tails: list[str]) -> Reading[None]:
        """Raises `ValueError` if it is malformed. `tails` are the patterns of what may follow."""

    def grammar(self, lark: Lark, arguments: Arguments, tail: str) -> str:
        """With the text that follows it."""


@dataclass(frozen=True)
class ObjectBody:
    """{"name": "f", "arguments": {"x": 1}}"""

    name_key: str = "name"
    arguments_key: str = "arguments"
    other_keys: tuple[str, ...] = ()  # such as an id, which the model makes up
    skipped: ClassVar = "[],;"
    wording = ""

    def read(self, cursor: TextCursor, call: Call, functions: Mapping[str, Json], tails: list[str]) -> Reading[None]:
        yield from cursor.need(wording.gap(self.skipped) + r"\{")
        first, has_arguments = True, False
        while (key := (yield from next_key(cursor, "}", first=first))) is not None:
            first = False
            if key in (self.arguments_key, "arguments", "parameters") and not has_arguments:
                has_arguments = True
                if (yield from cursor.take(GAP + HERE + r"\{")):
                    yield from read_arguments(cursor, call)
                else:  # in a string, as in the API's own messages
                    call.update(value_of((yield from read_value(cursor))))
            elif key == self.name_key and call.name is None:
                call.name = yield from read_value(cursor)
            elif key in ("type", "id", *self.other_keys):
                yield from read_value(cursor)
            else:
                raise ValueError("not a call")

    def grammar(self, lark: Lark, arguments: Arguments, tail: str) -> str:
        def pair(key: str, value: str) -> str:
            return f"{quoted(quoted(key))} {COLON} {value}"

        pairs = [
            pair(self.name_key, quoted(quoted(arguments.name))),
            pair(self.arguments_key, Values(lark, arguments).arguments()),
        ]
        others = [pair(key, r'/"[A-Za-z0-9_-]{1,32}"/') for key in self.other_keys]
        before, after = (f"({either(*others)} {COMMA})?", f"({COMMA} {either(*others)})?") if others else ("", "")
        return f'"{{" {before} {f" {COMMA} ".join(pairs)} {after} "}}" {wording.expression(lark, tail)}'


@dataclass(frozen=True)
class NamedBody:
    """f[ARGS]{"x": 1}, or Python's f(x=1), or Gemma 4's f{x:1}."""

    after_name: str = ""
    values: type[Values] = Values
    skipped: ClassVar = ""

    @property
    def wording(self) -> str:
        return self.after_name + (RAW_QUOTE if self.values is GemmaValues else "")

    def read(self, cursor: TextCursor, call: Call, functions: Mapping[str, Json], tails: list[str]) -> Reading[None]:
        call.name = (yield from cursor.need(NAME))[1]
        # Mistral's models often leave out the id that their template writes.
        spellings = (self.after_name, self.after_name.rpartition(wording.ID)[2])
        yield from cursor.need(*(GAP + wording.pattern(one, cursor.markers) for one in spellings))
        yield from read_arguments(cursor, call)

    def grammar(self, lark: Lark, arguments: Arguments, tail: str) -> str:
        spellings = dict.fromkeys((self.after_name, self.after_name.rpartition(wording.ID)[2]))
        middle = either(*(wording.expression(lark, one) for one in spellings)) if self.after_name else ""
        values = self.values(lark, arguments).arguments()
        return f"{quoted(arguments.name)} {middle} {values} {wording.expression(lark, tail)}"


@dataclass(frozen=True)
class Calls:
    """Two calls are: opening, head, body, tail, separator, head, body, tail, closing."""

    body: CallBody
    opening: str = ""
    head: str = ""
    tail: str = ""
    separator: str = ""
    closing: str = ""
    ends: tuple[str, ...] = ()  # tokens that end a turn of calls
    bare: bool = False  # whether an answer that starts with a brace is a call, even without the head
    one_call_a_turn: bool = False

    @property
    def wording(self) -> str:
        return "\n".join((self.opening, self.head, self.tail, self.separator, self.closing, self.body.wording))

    @property
    def marker(self) -> str:
        """What shows that calls begin."""
        start = (self.opening + self.head).partition(wording.ID)[0].strip()
        return next((one for one in wording.lexemes(start)[:1] if len(one) > 1), start)

    def starts(self, markers: Markers) -> dict[str, bool]:
        """The patterns of how calls begin, each with whether the outer tag is missing, which models often forget."""
        whole = self.opening + self.head
        inner = whole.removeprefix(self.marker).lstrip()
        texts = {whole: False} | ({inner: True} if inner.startswith("<") else {})
        return {wording.pattern(text, markers, self.body.skipped): bare for text, bare in texts.items() if text}

    def read(self, cursor: TextCursor, call: Call, functions: Mapping[str, Json], unwrapped: bool) -> Reading[None]:
        """One call, from after its head to after its tail."""
        tails = list(self._tails(cursor.markers, unwrapped))
        yield from self.body.read(cursor, call, functions, tails)
        yield from cursor.need(*(wording.gap(self.body.skipped) + tail for tail in tails))

    def read_on(self, cursor: TextCursor) -> Reading[bool]:
        """After a call: past the next one's head if one follows, and else past the closing."""
        gap, (head, closing) = wording.gap(self.body.skipped), self._patterns(cursor.markers, self.head, self.closing)
        (separator,) = self._patterns(cursor.markers, self.separator)
        listed = [gap + HERE + r"\{"] if self.body.skipped else []
        if self.opening and (head or not listed):
            listed.append(f"{gap}{separator}{gap}{head}" if head else rf"{gap}{separator}{gap}{HERE}{TOOL_NAME}+\(")
        if (yield from cursor.take(*listed)):
            return True
        cut = [self.closing[:at] for at in range(len(self.closing))]
        ends = [f"{gap}{one}{gap}{HERE}{END}" for one in dict.fromkeys(self._patterns(cursor.markers, *cut))]
        yield from cursor.take(*([gap + closing] if closing else []), *ends)
        return False

    def grammar(self, lark: Lark, options: ChatOptions) -> str:
        """For what follows `marker`."""
        every = map(Arguments, options.functions.values())
        call = lark.rule(either(*(lark.rule(self.body.grammar(lark, one, self.tail)) for one in every)))
        start, following, closing = (
            wording.expression(lark, text)
            for text in ((self.opening + self.head).removeprefix(self.marker), self.head, self.closing)
        )
        separator, gap = wording.expression(lark, self.separator.strip()), r"/\s{1,8}/?"
        if self.opening.endswith("[") or self.closing.startswith("]"):  # a list may be on several lines
            start, closing = f"{start} {gap}", f"{gap} {closing}"
        several = self.opening and options.several_calls and not self.one_call_a_turn
        if self.separator.strip():
            separator += f" {gap}"
        else:
            separator = wording.expression(lark, self.separator)
        others = f"({separator} {following} {call})*" if several else ""
        return lark.rule(f"{start} {call} {others} {closing}")

    def repeats(self, options: ChatOptions) -> bool:
        """Whether `marker` may come more than once."""
        return options.several_calls and not (self.opening or self.one_call_a_turn)

    def _patterns(self, markers: Markers, *texts: str) -> list[str]:
        return [wording.pattern(text, markers, self.body.skipped) for text in texts]

    def _tails(self, markers: Markers, unwrapped: bool) -> Iterator[str]:
        gap, (tail, head) = wording.gap(self.body.skipped), self._patterns(markers, self.tail, self.head)
        if tail or not self.bare:
            yield tail
        # Without the whole tail, a call counts only if nothing else can belong to it.
        following = [END, *([head] if head else []), *([r"\{"] if self.body.skipped else [])]
        (first,) = self._patterns(markers, "".join(wording.lexemes(self.tail.strip())[:1]))
        self_closing = isinstance(self.body, ObjectBody | NamedBody)
        for start in dict.fromkeys((first, "") if self_closing else (first,)):
            yield f"{start}{gap}{HERE}(?:{'|'.join(following)})"
        if unwrapped:
            yield first
