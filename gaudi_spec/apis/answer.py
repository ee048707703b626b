"""The answer to a query as a stream of events, which each API writes in its own format."""

from __future__ import annotations

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple

from gaudi_spec.apis.errors import ApiError
from gaudi_spec.apis.query import Query
from gaudi_spec.apis.schema import Json
from gaudi_spec.apis.tools import Origin, text_of
from gaudi_spec.decoding.reply import ToolCall
from gaudi_spec.decoding.request import NO_TOKEN, Completion, Request, Token

Kind = Literal["reasoning", "text", "call"]
Finish = Literal["eos", "stop", "length", "tool_calls"]

_NEVER = -9999.0  # OpenAI's stand-in for the logarithm of 0, which JSON lacks
_NO_TOOL = Origin("")


@dataclass(eq=False)
class AnswerPart:
    """A stretch of reasoning or of text, or one tool call."""

    index: int  # among the parts of its choice
    kind: Kind
    text: str = ""  # so far; of a call, the arguments as JSON, or a custom tool's input
    call_id: str = ""
    tool: Origin = _NO_TOOL
    call: ToolCall | None = None  # once it is whole and well formed
    tokens: list[Token] = field(default_factory=list)  # each that showed some of it, after those that showed nothing


@dataclass(eq=False)
class AnswerChoice:
    index: int
    request: Request
    completion: Completion  # the loop's, which may be ahead of the events until `finish` is set
    parts: list[AnswerPart] = field(default_factory=list)
    tokens: int = 0
    finish: Finish | None = None
    unshown: list[Token] = field(default_factory=list)  # the latest tokens, which belong to no part yet

    @property
    def calls(self) -> list[AnswerPart]:
        return [part for part in self.parts if part.kind == "call"]


class PartDelta(NamedTuple):
    part: AnswerPart
    text: str
    opens: bool  # the part is new, so the one before it is whole
    tokens: list[Token]


class Event(NamedTuple):
    """What some tokens add to one choice. A whole answer is one event for each choice."""

    choice: AnswerChoice
    first: bool
    deltas: list[PartDelta]
    tokens: list[Token]
    finish: Finish | None


class Usage(NamedTuple):
    """In tokens. A prompt counts once, however many choices it has. The last three count finished choices."""

    prompt: int
    cached: int
    new: int
    reasoning: int
    accepted: int
    rejected: int


class Answer:
    def __init__(self, model: str, query: Query, requests: Sequence[Request], spell: Callable[[int], bytes]) -> None:
        self.model, self.query, self.spell = model, query, spell
        self.created = int(time.time())
        self.choices = [AnswerChoice(index, request, Completion(request)) for index, request in enumerate(requests)]
        self._by_request = {choice.request: choice for choice in self.choices}

    @property
    def finished(self) -> bool:
        return all(choice.finish for choice in self.choices)

    def read(self, tokens: list[Token]) -> list[Event]:
        by_choice: dict[int, list[Token]] = {}
        for token in tokens:
            by_choice.setdefault(self._by_request[token.request].index, []).append(token)
        return [_advance(self.choices[index], own, self.query) for index, own in sorted(by_choice.items())]

    def usage(self) -> Usage:
        firsts = self.choices[:: self.query.samples]
        finished = [choice.completion for choice in self.choices if choice.finish]
        return Usage(
            prompt=sum(len(choice.request.prompt_ids) for choice in firsts),
            cached=sum(choice.completion.cached_tokens for choice in firsts),
            new=sum(choice.tokens for choice in self.choices),
            reasoning=sum(one.reasoning_tokens for one in finished),
            accepted=sum(one.accepted for one in finished),
            rejected=sum(one.drafted - one.accepted for one in finished),
        )


def _advance(choice: AnswerChoice, tokens: list[Token], query: Query) -> Event:
    last = tokens[-1]
    if last.finish_reason == "error":
        raise ApiError(400, f"The answer could not go on: {last.completion.error}", code="answer_failed")
    first, choice.completion = choice.completion is not last.completion, last.completion
    known = {part: len(part.tokens) for part in choice.parts[-1:]}
    added: dict[AnswerPart, list[str]] = {}
    for token in tokens:
        choice.unshown.append(token)
        for piece in _pieces(token, choice.parts[-1] if choice.parts else None, query):
            part = choice.parts[-1] if choice.parts else None
            if part is None or (part.kind, part.call_id) != (piece.kind, piece.call_id):
                choice.parts.append(part := replace(piece, index=len(choice.parts), text=""))
            text = piece.text[len(part.text) :] if piece.call else piece.text
            added.setdefault(part, []).append(text)
            part.text, part.call = part.text + text, piece.call
            part.tokens += choice.unshown
            choice.unshown = []
    deltas = [
        PartDelta(part, "".join(texts), part not in known, part.tokens[known.get(part, 0) :])
        for part, texts in added.items()
    ]
    real = [token for token in tokens if token.id != NO_TOKEN]
    choice.tokens += len(real)
    choice.finish = last.finish_reason
    if last.finish_reason and choice.calls:
        # A call that broke while it was streamed must not be run. Clients know that of one that the length has cut.
        whole = last.finish_reason != "length" and all(part.call for part in choice.calls)
        choice.finish = "tool_calls" if whole else "length"
    return Event(choice, first, deltas, real, choice.finish)


def _pieces(token: Token, latest: AnswerPart | None, query: Query) -> Iterator[AnswerPart]:
    """What a token adds, in order. A call that is whole comes with all of its text."""

    def origin(name: str) -> Origin:
        return query.origins.get(name, Origin(name))

    calls = []
    for call in token.tool_calls:
        tool = origin(call.name)
        text = text_of(call.arguments) if tool.custom else json.dumps(call.arguments, ensure_ascii=False)
        calls.append(AnswerPart(0, "call", text, call.id, tool, call))
    if calls and latest and calls[0].call_id == latest.call_id:
        yield calls.pop(0)
    if token.reasoning:
        yield AnswerPart(0, "reasoning", token.reasoning)
    if token.text:
        yield AnswerPart(0, "text", token.text)
    yield from calls
    if query.streamed and (piece := token.call_piece) and not origin(piece.name).custom:
        yield AnswerPart(0, "call", piece.arguments, piece.id, origin(piece.name))


class Writer(ABC):
    """One API's format."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer

    @abstractmethod
    def whole(self, events: list[Event]) -> Json: ...

    def _name(self, token: int) -> str:
        return self.answer.spell(token).decode(errors="backslashreplace")

    def _scored(self, tokens: list[Token], *, with_bytes: bool = True) -> list[Json]:
        """Their log-probabilities, as OpenAI's chats and responses list them."""

        def entry(token: int, logprob: float | None) -> Json:
            spelled = {"bytes": list(self.answer.spell(token))} if with_bytes else {}
            return {"token": self._name(token), "logprob": finite(logprob), **spelled}

        return [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top_logprobs]}
            for token in tokens
            if token.logprob is not None and token.finish_reason != "eos"
        ]


class StreamWriter(Writer):
    """The format of an API that the server streams."""

    named: ClassVar[bool] = False  # a chunk is sent as an event named by its "type", and no [DONE] follows the last

    @abstractmethod
    def chunks(self, event: Event) -> Iterable[Json]:
        """Nothing is sent before the first event, as load tools time the first chunk."""

    @abstractmethod
    def closing(self) -> list[Json]:
        """The chunks that follow the last event."""

    def keep_alive(self) -> list[Json]:
        """Chunks that add nothing, for a stream that has been silent. With none, a comment is sent."""
        return []

    def failure(self, error: ApiError) -> list[Json]:
        """The last chunks of a stream that an error ends."""
        return [error.for_openai()]


def finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _NEVER else _NEVER


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
