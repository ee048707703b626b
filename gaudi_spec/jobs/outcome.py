"""All that a run reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from gaudi_spec.engine.statistics import Statistics, ratio
from gaudi_spec.jobs.generation import Generation

# An answer is cut by --max_new_tokens, by its line's own limit or by a full context. A cut one may be an error too.
Ending = Literal["answer", "limit", "own limit", "context", "error"]


@dataclass
class Outcome:
    generations: Callable[[], Iterable[Generation]] = tuple  # in input order; may read them from disk at each call
    statistics: Statistics = field(default_factory=Statistics)
    seconds: float = 0.0  # on the wall, tokenization included
    joules: float | None = None
    warmup_seconds: float = 0.0
    endings: Counter[Ending] = field(default_factory=Counter)  # of the answers that are kept
    advice: str | None = None
    interrupted: bool = False
    comparison_lines: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # further keys of results.json

    @property
    def cut(self) -> int:
        return self.endings["limit"] + self.endings["own limit"] + self.endings["context"]

    @property
    def throughput(self) -> float:
        return ratio(self.statistics.tokens, self.seconds)

    @property
    def first_token_latency(self) -> float:
        return ratio(self.statistics.first_token_seconds, self.statistics.requests)

    @property
    def rest_token_latency(self) -> float:
        return ratio(1, self.statistics.tokens_per_second)

    @property
    def e2e_latency(self) -> float:
        return self.first_token_latency + ratio(self.statistics.decoding_seconds, self.statistics.requests)
