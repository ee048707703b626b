"""How one run is timed."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gaudi_spec.decoding.request import Completion, Token
from gaudi_spec.engine.statistics import Statistics, ratio


@dataclass(frozen=True)
class Run:
    """One contender on one batch. Its time is split by whether any prompt still waited for its first token."""

    token_ids: list[list[int]] = field(default_factory=list)
    prefill_seconds: float = 0.0
    decoding_seconds: float = 0.0
    decoded_tokens: int = 0  # those committed within `decoding_seconds`
    statistics: Statistics = field(default_factory=Statistics)
    joules: float | None = None  # prefill included
    interrupted: bool = False
    origins: Counter[str] = field(default_factory=Counter)  # of its tokens

    @property
    def seconds(self) -> float:
        return self.prefill_seconds + self.decoding_seconds

    @property
    def throughput(self) -> float:
        """All new tokens over the whole time."""
        return ratio(self.statistics.tokens, self.seconds)

    @property
    def decoding_speed(self) -> float:
        return ratio(self.decoded_tokens, self.decoding_seconds)


def total(runs: Sequence[Run]) -> Run:
    """The runs as one. It has an energy only if each of them does."""
    joules = [run.joules for run in runs if run.joules is not None]
    return Run(
        [ids for run in runs for ids in run.token_ids],
        sum(run.prefill_seconds for run in runs),
        sum(run.decoding_seconds for run in runs),
        sum(run.decoded_tokens for run in runs),
        sum((run.statistics for run in runs), Statistics()),
        sum(joules) if joules and len(joules) == len(runs) else None,
        any(run.interrupted for run in runs),
        sum((run.origins for run in runs), Counter()),
    )


class Stopwatch:
    """Times `sequences` answers, decoded `batch_size` at once, from now to the latest token.

    Rows decode while other prompts are prefilled, in the same steps. Such a step counts as prefill, and its tokens do
    not count as decoded: with their time left out, they would be free.
    """

    def __init__(self, sequences: int = 1, batch_size: int = 1, clock: Callable[[], float] = time.perf_counter) -> None:
        self.answers: dict[int, Completion] = {}  # by their numbers, from their first tokens on
        self._sequences = sequences
        self._batch_size = batch_size
        self._finished = 0
        self._origins = Counter[str]()
        self._prefill_seconds = self._decoding_seconds = 0.0
        self._prefill_tokens = 0  # of the prefills that have ended
        self._tokens_before = 0  # committed when the latest prefill began
        self._clock = clock
        self._latest = clock()

    def add(self, number: int, token: Token) -> None:
        before, self._latest = self._latest, self._clock()
        prefilling = self._prefilling
        if prefilling:
            self._prefill_seconds += self._latest - before
        else:
            self._decoding_seconds += self._latest - before
        self.answers[number] = token.completion
        self._origins[token.origin] += 1
        self._finished += token.finish_reason is not None
        # A step commits all its tokens before it hands out the first, so they are counted in the completions.
        if prefilling and not self._prefilling:
            self._prefill_tokens += self._committed - self._tokens_before
        elif self._prefilling and not prefilling:
            self._tokens_before = self._committed

    def read(self) -> Run:
        """The run so far. Another thread may be adding to it."""
        answers, statistics = self.answers.copy(), Statistics()
        for answer in answers.values():
            statistics.add(answer)
        return Run(
            [list(answers[number].token_ids) if number in answers else [] for number in range(self._sequences)],
            self._prefill_seconds,
            self._decoding_seconds,
            (self._tokens_before if self._prefilling else statistics.tokens) - self._prefill_tokens,
            statistics,
            interrupted=self._finished < self._sequences,
            origins=self._origins.copy(),
        )

    @property
    def _prefilling(self) -> bool:
        return len(self.answers) < min(self._sequences, self._batch_size + self._finished)

    @property
    def _committed(self) -> int:
        return sum(len(answer.token_ids) for answer in self.answers.values())
