"""What goes into the loop, and what comes out."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from gaudi_spec.decoding.reply import CallPiece, Delta, ReplyFormat, ToolCall
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.prefixes.matching import Scope

if TYPE_CHECKING:
    from torch import Tensor

    from gaudi_spec.decoding.constraint import SharedMatcher

Origin = Literal["target", "assistant", "lookup", "grammar"]
FinishReason = Literal["eos", "stop", "length", "error"]
NO_TOKEN = -1  # the id of the one `Token` that ends a request for no new tokens


class Choice(NamedTuple):
    """The target's token for one position."""

    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, eq=False)
class Request:
    """One sequence to decode. Requests compare by identity, so they can key a dict."""

    prompt_ids: tuple[int, ...]
    settings: Settings
    sample: int = 0  # tells apart the samples drawn for one prompt and seed
    # The caller's hooks may keep state. Each runs on the host, for the target alone, once for each committed
    # token and in order. Both get the whole text's ids. `processor` maps the penalized logits, [vocabulary],
    # to new ones before temperature and truncation; `should_stop` sees the new token too.
    processor: Callable[[list[int], Tensor], Tensor] | None = None
    should_stop: Callable[[list[int]], bool] | None = None
    matcher: SharedMatcher | None = field(default=None, repr=False)  # the settings' constraint, compiled
    reply_format: ReplyFormat = field(default_factory=ReplyFormat, repr=False)
    # Whose text it is, from `owner_of`. Nothing learnt from one owner's text may serve another's request.
    # None is the program that loaded the model, which may know all its own texts.
    owner: str | None = field(default=None, repr=False)
    text_matcher: SharedMatcher | None = field(default=None, repr=False)  # the same without calls, if it has both

    def __getstate__(self) -> dict[str, Any]:
        """Answers are pickled for the other ranks, with their requests, and a matcher cannot be."""
        return vars(self) | {"matcher": None, "text_matcher": None, "reply_format": ReplyFormat()}


def owner_of(api_key: str | None, cache_salt: str | None = None) -> str:
    """The same for the same key and salt, in any process. It holds neither, and what precedes its dash is the key's."""
    parts = (["gaudi-spec key", api_key or ""], ["gaudi-spec salt", api_key or "", cache_salt or ""])
    return "-".join(hashlib.sha256(json.dumps(part).encode()).hexdigest()[:32] for part in parts)


def scope_of(request: Request, long: bool = False) -> Scope:
    return Scope(request.owner, tuple(request.settings.eos_token_ids or ()), long)


def number_samples(requests: Iterable[Request]) -> list[Request]:
    """A prompt that is given twice is sampled twice, under one seed too."""
    samples: dict[tuple[int, ...], count[int]] = defaultdict(count)
    return [replace(request, sample=next(samples[request.prompt_ids])) for request in requests]


@dataclass
class Completion:
    """A request's answer. It grows as tokens are committed, and is whole once `finish_reason` is set."""

    request: Request = field(repr=False)
    token_ids: list[int] = field(default_factory=list)  # the end-of-text token included, if it stopped there
    text: str = ""  # the new text, cut before a stop string; of a chat, without its reasoning and calls
    logprobs: list[float] = field(default_factory=list)  # filled when `Settings.logprobs` is set
    finish_reason: FinishReason | None = None
    rounds: int = 0  # steps of the target after the one that gave the first token
    drafted: int = 0
    accepted: int = 0
    cached_tokens: int = 0  # tokens of the prompt that were in the cache already
    tokens_past_eos: int = 0  # new tokens after an ignored end-of-text token
    first_token_seconds: float = 0.0  # from taking a row to the first token
    decoding_seconds: float = 0.0  # from the first token to the latest
    prompt_logprobs: list[Choice] = field(default_factory=list)  # if asked for: for each of its tokens but the first
    error: str | None = None  # why it finished with the reason "error"
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0

    @property
    def prompt_ids(self) -> list[int]:
        """The prompt as the model read it."""
        return list(self.request.prompt_ids)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a chat message, to append to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: part for name, part in parts.items() if part}

    def add(self, delta: Delta) -> None:
        self.text += delta.text
        self.reasoning += delta.reasoning
        self.tool_calls += delta.tool_calls
        self.reasoning_tokens += delta.in_reasoning


@dataclass(frozen=True)
class Token:
    """One committed token."""

    completion: Completion = field(repr=False)
    id: int
    text: str  # what may be shown now: held back while it could be part of a stop string or of a character
    origin: Origin
    finish_reason: FinishReason | None = None
    logprob: float | None = None  # under the target's raw distribution, before penalties and temperature
    top_logprobs: tuple[tuple[int, float], ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # each arrives whole, once it is known to be well formed
    call_piece: CallPiece | None = None  # of a long call that is still being written

    @property
    def request(self) -> Request:
        return self.completion.request
