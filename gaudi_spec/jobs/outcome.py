"""All that a run reports."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from gaudi_spec.engine.statistics import Statistics, ratio
from gaudi_spec.jobs.generation import Generation


@dataclass
class Outcome:
    generations: Callable[[], Iterable[Generation]]  # in input order; may read them from disk at each call
    statistics: Statistics = field(default_factory=Statistics)
    seconds: float = 0.0  # on the wall, tokenization included
    joules: float | None = None
    warmup_seconds: float = 0.0
    shortest_at_limit: float = math.inf  # the fewest new tokens of a sequence that ended for its length
    advice: str | None = None
    interrupted: bool = False
    comparison_lines: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # further keys of results.json

    def add(self, generation: Generation) -> None:
        self.statistics += generation.statistics
        if generation.finish_reason == "length":
            self.shortest_at_limit = min(self.shortest_at_limit, len(generation.token_ids))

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
