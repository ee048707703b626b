"""The measurements of a run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from gaudi_spec.jobs.generation import Generation


@dataclass
class Totals:
    seconds: float = 0.0  # on the wall, tokenization included
    joules: float | None = None
    sequences: int = 0
    tokens: int = 0
    first_token_seconds: float = 0.0
    decoding_seconds: float = 0.0
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    tokens_past_eos: int = 0
    shortest_at_limit: float = math.inf  # the fewest new tokens of a sequence that ended for its length

    def add_energy(self, joules: float | None) -> None:
        if joules is not None:
            self.joules = (self.joules or 0.0) + joules

    def add(self, generation: Generation) -> None:
        if generation.token_ids:
            self.sequences += 1
            if generation.finish_reason == "length":
                self.shortest_at_limit = min(self.shortest_at_limit, len(generation.token_ids))
            self.tokens += len(generation.token_ids)
            for name, value in vars(generation.statistics).items():
                setattr(self, name, getattr(self, name) + value)

    @property
    def throughput(self) -> float:
        return _ratio(self.tokens, self.seconds)

    @property
    def first_token_latency(self) -> float:
        return _ratio(self.first_token_seconds, self.sequences)

    @property
    def rest_token_latency(self) -> float:
        return _ratio(self.decoding_seconds, self.tokens - self.sequences)

    @property
    def e2e_latency(self) -> float:
        return _ratio(self.first_token_seconds + self.decoding_seconds, self.sequences)

    @property
    def acceptance(self) -> float:
        return _ratio(self.accepted, self.drafted)

    @property
    def tokens_per_round(self) -> float:
        return _ratio(self.tokens - self.sequences, self.rounds)


@dataclass
class Outcome:
    """All that a run reports."""

    totals: Totals
    generations: Callable[[], Iterable[Generation]]  # in input order; may read them from disk at each call
    warmup_seconds: float
    advice: str | None = None
    interrupted: bool = False
    comparison_lines: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # further keys of results.json


def _ratio(total: float, count: float) -> float:
    return total / count if count else 0.0
