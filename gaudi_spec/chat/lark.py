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


class Lark:
    """Each method returns an expression to use in further rules."""

    def __init__(self, markers: Markers, control_ids: Collection[int]) -> None:
        self._markers, self._control_ids = markers, control_ids
        self._lines: list[str] = []

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def declare(self) -> str:
        """The name of a rule that may refer to itself. `define` gives it its body."""
        self._lines.append("")
        return f"rule_{len(self._lines) - 1}"

    def define(self, name: str, body: str, attributes: str = "") -> str:
        self._lines[int(name.removeprefix("rule_"))] = f"{name}{attributes}: {body}"
        return name

    def rule(self, body: str) -> str:
        return self.define(self.declare(), body)

    def terminal(self, body: str) -> str:
        self._lines.append(f"TERMINAL_{len(self._lines)}: {body}")
        return f"TERMINAL_{len(self._lines) - 1}"

    def literal(self, text: str) -> str:
        """Markers in it become their tokens."""
        pieces = re.split(f"({self._markers.pattern.pattern})", text)
        parts = (f"<[{self._markers.ids[one]}]>" if at % 2 else quoted(one) for at, one in enumerate(pieces) if one)
        return " ".join(parts)

    def until(self, marker: str, text: str = TEXT) -> str:
        """A text that matches the terminal expression and does not hold the marker, then the marker."""
        if marker in self._markers.ids:
            return f"{self.terminal(text)} {self.literal(marker)}"
        body = self.terminal(f"{self.without(marker, text)} {quoted(marker)}")
        return self.define(self.declare(), body, "[lazy]")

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
        if marker in self._markers.ids:
            return self.terminal(text)
        return self.terminal(f"({text}) & ~({TEXT} {quoted(marker)} {TEXT})")

    def json(self, schema: dict[str, Any], *, strict: bool) -> str:
        """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
        options = JSON_OPTIONS | schema.get("x-guidance", {}) | {"lenient": not strict}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    """Lark ends a pattern at a slash or at the end of the line."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    escaped = re.sub(r"\\.|[/\n\r]", lambda match: escapes.get(match[0], match[0]), pattern)
    return f"/{escaped}/"


def either(*choices: str | None) -> str:
    return f"({' | '.join(filter(None, choices))})"
