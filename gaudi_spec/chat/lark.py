"""Builds a grammar in llguidance's Lark syntax, rule by rule."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any

from gaudi_spec.chat.markers import Markers
from gaudi_spec.errors import require

TEXT = "/(?s:.*)/"  # it takes no marker that is a token
# One line, spaced as models write it. Free white space would leave fewer tokens forced, and lets small models loop.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": False}
_BITS = 64  # of a rule's parameter


class Lark:
    """Each method returns an expression to use in further rules."""

    def __init__(self, markers: Markers, control_ids: Collection[int]) -> None:
        self._markers, self._control_ids = markers, control_ids
        self._lines: list[str] = []
        self._named: dict[str, str] = {}  # by body: many tools have arguments alike

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def declare(self) -> str:
        """The name of a rule that may refer to itself. `define` gives it its body."""
        self._lines.append("")
        return f"rule_{len(self._lines) - 1}"

    def define(self, name: str, body: str, attributes: str = "") -> str:
        self._lines[int(name.removeprefix("rule_"))] = f"{name}{attributes}: {body}"
        return name

    def rule(self, body: str, attributes: str = "") -> str:
        key = f"rule{attributes}: {body}"
        if key not in self._named:
            self._named[key] = self.define(self.declare(), body.strip() or '""', attributes)
        return self._named[key]

    def terminal(self, body: str) -> str:
        if body not in self._named:
            self._named[body] = name = f"TERMINAL_{len(self._lines)}"
            self._lines.append(f"{name}: {body}")
        return self._named[body]

    def any_order(self, required: list[str], optional: list[str], other: str | None, separator: str) -> str:
        """Each of the first once, each of the second once at most, and `other` any number of times.

        A rule's parameter has a bit for each that was written. Those that get none come first, or may repeat.
        """
        required, optional = list(map(self.rule, required)), list(map(self.rule, optional))
        leading = "".join(f"{one} {separator} " for one in required[_BITS:])
        required = required[:_BITS]
        tracked = [*required, *optional][:_BITS]
        free = optional[_BITS - len(required) :] + ([self.rule(other)] if other else [])
        if not tracked:
            return f"({free[0]} ({separator} {free[0]})*)?" if free else ""
        item, rest = self.declare(), self.declare()
        choices = [f"{one} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(tracked)]
        self.define(item, " | ".join(choices + [f"{one} {rest}::_" for one in free]), "::_")
        whole = f" %if is_ones([0:{len(required)}])" if required else ""
        more = "" if free else f" %if not(is_ones([0:{len(tracked)}]))"
        self.define(rest, f'""{whole} | {separator} {item}::_{more}', "::_")
        start = self.rule(f"{leading}{item}::0x0")
        return start if required else f"{start}?"

    def literal(self, text: str) -> str:
        """Markers in it become their tokens."""
        pieces = re.split(f"({self._markers.pattern.pattern})", text)
        parts = (f"<[{self._markers.ids[one]}]>" if at % 2 else quoted(one) for at, one in enumerate(pieces) if one)
        return " ".join(parts)

    def stepwise(self, text: str) -> str:
        """A literal whose signs are lexemes of their own. The lexer takes the longest, and never goes back."""
        pieces = re.findall(rf"{self._markers.pattern.pattern}|[A-Za-z]+|.", text, re.DOTALL)
        return self.rule(" ".join(map(self.literal, pieces))) if text else ""

    def plain_start(self, text: str) -> str:
        """What comes before its first marker."""
        return self._markers.pattern.split(text)[0]

    def until(self, marker: str, text: str = TEXT) -> str:
        """A text that matches the terminal expression and does not hold the marker, then the marker."""
        if (start := self.plain_start(marker)) != marker:
            body = self.terminal(f"{text} {quoted(start)}" if start else text)
            return f"{body} {self.stepwise(marker.removeprefix(start))}"
        return self.rule(self.terminal(f"{self.without(marker, text)} {quoted(marker)}"), "[lazy]")

    def reasoning(self, marker: str, budget: int | None) -> str:
        """Up to `budget` tokens of text, then the marker. llguidance's own `max_tokens` cannot take drafts back."""
        if budget is None:
            return self.until(marker)
        token = self.token_but(marker, *self._control_ids)
        return f"{token}{{0,{budget}}} {self.literal(marker)}" if budget else self.literal(marker)

    def token_but(self, marker: str, *others: int) -> str:
        require(
            marker in self._markers.ids,
            f"This model writes {marker} as ordinary text, so its reasoning cannot be limited. Drop the budget.",
        )
        return self.rule(f"<[^{','.join(map(str, sorted({self._markers.ids[marker], *others})))}]>")

    def without(self, marker: str, text: str = TEXT) -> str:
        if self._markers.pattern.search(marker):
            return self.terminal(text)
        return self.terminal(f"({text}) & ~({TEXT} {quoted(marker)} {TEXT})")

    def json(self, schema: dict[str, Any], *, strict: bool) -> str:
        """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
        options = JSON_OPTIONS | schema.get("x-guidance", {}) | {"lenient": not strict}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")


def quoted(text: Any) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    """Lark ends a pattern at a slash or at the end of the line."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    escaped = re.sub(r"\\.|[/\n\r]", lambda match: escapes.get(match[0], match[0]), pattern)
    return f"/{escaped}/"


def either(*choices: str | None) -> str:
    return f"({' | '.join(filter(None, choices))})"
