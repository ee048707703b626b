"""The one set of counters. A `Completion` holds its own share of them, and every total is a `Statistics`."""

from __future__ import annotations

from dataclasses import dataclass, fields

from gaudi_spec.decoding.request import Completion


def ratio(top: float, bottom: float) -> float:
    """0 where nothing has been counted or timed."""
    return top / bottom if bottom else 0.0


@dataclass
class Statistics:
    """Sums over requests. `Completion` explains the fields that it shares."""

    requests: int = 0
    tokens: int = 0  # new tokens really produced
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    tokens_past_eos: int = 0
    first_token_seconds: float = 0.0
    decoding_seconds: float = 0.0  # summed over requests, so rows of one batch each count
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def add(self, completion: Completion) -> None:
        self.requests += 1
        self.tokens += len(completion.token_ids)
        self.prompt_tokens += len(completion.request.prompt_ids)
        for name in _SHARED:
            setattr(self, name, getattr(self, name) + getattr(completion, name))

    def __add__(self, other: Statistics) -> Statistics:
        return Statistics(*(getattr(self, one.name) + getattr(other, one.name) for one in fields(self)))

    @property
    def acceptance(self) -> float:
        """The share of verified drafts that were committed."""
        return ratio(self.accepted, self.drafted)

    @property
    def tokens_per_round(self) -> float:
        """1 for plain decoding. First tokens come from the prefill, and are left out."""
        return ratio(max(self.tokens - self.requests, 0), self.rounds)

    @property
    def tokens_per_second(self) -> float:
        """One row's speed, from the first token on."""
        return ratio(max(self.tokens - self.requests, 0), self.decoding_seconds)


_SHARED = {one.name for one in fields(Statistics)} & {one.name for one in fields(Completion)}
