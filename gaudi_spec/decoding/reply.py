"""The parts of an answer, and the protocol of the parsers that tell them apart."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True)
class ToolCall:
    """A well-formed call of one of the request's tools."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=new_call_id, compare=False)


class CallPiece(NamedTuple):
    """More of a long call's arguments, as JSON. The pieces stop short of its end, and no call follows if it breaks."""

    id: str
    name: str
    arguments: str


class Delta(NamedTuple):
    """What one token adds to each part."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    in_reasoning: bool = False  # whether the token counts as reasoning, though its text may be held back
    call_piece: CallPiece | None = None


class ReplyParser(Protocol):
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
    parser: Callable[[], ReplyParser] = Verbatim
    structure: Collection[str] = ()  # a stop string that holds one of these counts in any part, and others in the text
