"""The parts of an answer, and the protocol of the parsers that tell them apart."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


@dataclass(frozen=True)
class ToolCall:
    """A well-formed call of one of the request's tools."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False)


class Delta(NamedTuple):
    """What one token adds to each part."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    in_reasoning: bool = False  # whether the token counts as reasoning, though its text may be held back


class Parser(Protocol):
    def feed(self, text: str, last: bool) -> Delta:
        """The parts that this text makes final. The sum does not depend on how the text is cut."""


class Verbatim:
    """The parser of an answer that is all text."""

    def feed(self, text: str, last: bool) -> Delta:
        return Delta(text)


@dataclass(frozen=True)
class ReplyFormat:
    """How a request's tokens are read."""

    markers: Mapping[int, str] = field(default_factory=dict)  # the text that the parser gets for these tokens
    parser: Callable[[], Parser] = Verbatim
