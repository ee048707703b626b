"""Arguments that each stand between tags, with no quotes or escapes, so that only the schema tells their type."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from gaudi_spec.chat.formats import wording
from gaudi_spec.chat.formats.base import Call, dumped
from gaudi_spec.chat.formats.calls import NAME
from gaudi_spec.chat.formats.cursor import END, GAP, HERE, Reading, TextCursor
from gaudi_spec.chat.formats.literals import value_of
from gaudi_spec.chat.formats.schemas import KINDS, Arguments
from gaudi_spec.chat.formats.values import PythonValues
from gaudi_spec.chat.lark import Lark, either, quoted
from gaudi_spec.chat.options import Json

_KEY = r'(?P<key>[^\n"<>\ud800-\udfff]{1,256}+)'
_ANY_KEY = r'/[^\s"<>]([^\n"<>]*[^\s"<>])?/'


@dataclass(frozen=True)
class PairsBody:
    """f><parameter=x>1</parameter>, as in Qwen3.5, or f<arg_key>x</arg_key><arg_value>1</arg_value>, as in GLM."""

    after_name: str
    before_key: str
    before_string: str
    before_other: str  # differs if the format says which values are strings
    after_value: str
    between: str  # white space, from one pair to the next
    skipped: ClassVar = ""

    @property
    def wording(self) -> str:
        return "\n".join((self.after_name, self.before_key, self.before_string, self.before_other, self.after_value))

    def read(self, cursor: TextCursor, call: Call, functions: Mapping[str, Json], tails: list[str]) -> Reading[None]:
        call.name = (yield from cursor.need(NAME))[1]
        yield from cursor.need(GAP + wording.pattern(self.after_name, cursor.markers))
        arguments = Arguments(functions.get(call.name, {"name": call.name}))
        texts: dict[str, str] = {}
        while pair := (yield from cursor.take(GAP + self._key(cursor))):
            if (key := pair["key"].strip()) in texts:
                raise ValueError("an argument comes twice")
            choices = arguments.choices(key, arguments.cases)
            if self.before_string != self.before_other:
                choices = [{"type": "string"}] if pair["string"] is not None else []
            if self.before_string.endswith("\n"):
                yield from cursor.take("\n")
            kinds, unwritten = {one["type"] for one in choices}, arguments.names() - {key, *texts}
            pieces: list[str] = []
            if kinds == {"string"}:
                call.key(key)
                call.quote()
                yield from self._value(cursor, tails, unwritten, pieces.append, call.piece)
                call.quote()
            else:
                yield from self._value(cursor, tails, unwritten, pieces.append)
            texts[key] = "".join(pieces)
            # In a union, the other arguments may tell whether it is a string, so it waits for them.
            if kinds != {"string"} and not ("string" in kinds and len(arguments.cases) > 1):
                call.update({key: _typed(texts[key], choices)})
        if waiting := [key for key in texts if key not in call.keys]:
            readings = {key: _readings(text) for key, text in texts.items()}
            cases = [one for one in arguments.cases if _is_case(arguments, one, readings)] or arguments.cases
            call.update({key: _typed(texts[key], arguments.choices(key, cases)) for key in waiting})

    def _key(self, cursor: TextCursor) -> str:
        before, string, other = (
            wording.pattern(text, cursor.markers) for text in (self.before_key, self.before_string, self.before_other)
        )
        return f"{before}{_KEY}(?:(?P<string>{string})|{other})"

    def _value(
        self, cursor: TextCursor, tails: list[str], unwritten: set[str], *sinks: Callable[[str], object]
    ) -> Reading[None]:
        """A value may hold the format's own tags. Its closing tag is the one that the rest of the call follows.

        If that is missing, the value ends where another of the tool's arguments begins, or where the turn ends.
        """
        seen, key = cursor.markers.seen, self._key(cursor)
        closing = "\n?+" * self.after_value.startswith("\n") + wording.pattern(self.after_value, cursor.markers)
        line = "\n" * ("\n" in self.after_value + self.between)
        following = [one.replace(HERE, "") for one in (key, *tails)]
        patterns = [
            *(f"(?P<last>{closing}){HERE}{GAP}{one}" for one in following),
            f"(?P<closing>{closing})",
            f"(?P<line>{line}){key}",
            key,
            *(f"(?P<unclosed>\n?+){HERE}{one}{GAP}{END}" for one in following[1:2]),
        ]
        firsts = "\n<" + seen(self.after_value.strip())[0] + seen(self.before_key)[0]
        firsts += "".join(filter(None, (re.sub(r"^\\", "", tail)[:1] for tail in tails)))
        depth, nested = 0, False  # of pairs inside the value, and whether there were any

        def add(text: str) -> None:
            for sink in sinks:
                sink(cursor.markers.spelled(text))

        while match := (yield from cursor.scan(firsts, patterns, add)):
            found = match.groupdict()
            if "last" in found or "closing" in found:
                if "last" in found and not depth:
                    return
                depth = max(depth - 1, 0)
            elif "unclosed" in found:
                if nested:
                    break
                return
            elif "line" in found and not nested and found["key"].strip() in unwritten:
                cursor.at = match.start()
                return
            else:
                depth, nested = depth + 1, True
            add(cursor.since(match.start()))
        raise ValueError("an argument is not closed")

    def grammar(self, lark: Lark, arguments: Arguments, tail: str) -> str:
        # A string ends at its closing tag only if that is followed by what both a pair and the tail begin with.
        shared = wording.shared_start(lark.plain_start(self.between + self.before_key), lark.plain_start(tail))
        exact = self.after_name.endswith(self.between) and self.between and tail.startswith(self.between)
        shared = shared if exact else ""
        name_end = self.after_name.removesuffix(self.between) + shared if shared else self.after_name.rstrip()
        closing = self.after_value + shared
        gap = "" if shared else '"\\n"?'
        before_key, tail = (
            text.removeprefix(shared) if shared else text.lstrip() for text in (self.between + self.before_key, tail)
        )
        values = PythonValues(lark, arguments)  # some templates print them as Python does

        def value(part: Json) -> str:
            if part["type"] == "string":
                before, rest = self.before_string, lark.until(closing, arguments.raw_string(lark, part))
            else:
                before, rest = self.before_other, f"{values.of_one_type(part)} {lark.stepwise(closing)}"
            return f"{wording.expression(lark, before)} {rest}"

        def pair(key: str, schema: Any) -> str:
            choices = either(*map(value, arguments.alternatives(schema)))
            return f"{gap} {wording.expression(lark, before_key)} {key} {choices}"

        pairs = either(*(lark.rule(values.members(one, quoted, _ANY_KEY, pair, "")) for one in arguments.objects()))
        start, end = wording.expression(lark, name_end), wording.expression(lark, tail)
        return f"{quoted(arguments.name)} {start} {pairs} {gap} {end}"


def _typed(text: str, choices: list[Json]) -> Any:
    if allowed := _allowed(_readings(text), choices):
        return allowed[0]
    with suppress(ValueError):
        if all(one["type"] != "string" for one in choices):
            return value_of(text)
    return text


def _readings(text: str) -> list[Any]:
    """The values that the text may stand for. The string comes last."""
    with suppress(ValueError):
        if not isinstance(value := value_of(text), str):
            dumped(value)  # NaN is a word, but no number
            return [value, text]
    return [text]


def _allowed(values: list[Any], choices: list[Json]) -> list[Any]:
    def allows(choice: Json, value: Any) -> bool:
        fits = choice["type"] == KINDS[type(value)] or (choice["type"] == "number" and type(value) is int)
        return fits and choice.get("const", value) == value

    return [value for value in values if any(allows(one, value) for one in choices)]


def _is_case(arguments: Arguments, case: Json, readings: Mapping[str, list[Any]]) -> bool:
    closed = case.get("additionalProperties") is False and "patternProperties" not in case
    if set(case.get("required", ())) - readings.keys() or (closed and readings.keys() - case["properties"].keys()):
        return False
    return all(_allowed(values, arguments.choices(key, [case])) for key, values in readings.items())
