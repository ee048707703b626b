"""Runs contenders in turn on each prompt, since only ratios between neighbouring runs survive a noisy machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gaudi_spec.bench.energy import measuring_energy
from gaudi_spec.bench.machine import time_step
from gaudi_spec.decoding.request import Request
from gaudi_spec.engine.engine import Engine
from gaudi_spec.host.progress import progress_bar


@dataclass(frozen=True)
class Run:
    """One contender on one heat."""

    token_ids: list[list[int]]
    first_token_seconds: float  # until every prompt has its first token
    decoding_seconds: float  # from then on
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    joules: float | None = None  # reading the prompts included

    @property
    def tokens(self) -> int:
        """Those produced within `decoding_seconds`."""
        return sum(len(ids) - 1 for ids in self.token_ids)


@dataclass(frozen=True)
class Contender:
    name: str
    decode: Callable[[Sequence[Request]], Run]
    reset: Callable[[], None] = lambda: None  # called before the prompts are repeated
    # Called off the clock before each run, since the system may have paged weights out while the others ran.
    wake: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Heat:
    """Prompts that are decoded together: one, unless the benchmark is of batches."""

    category: str
    requests: Sequence[Request]


@dataclass(frozen=True)
class Result:
    category: str
    runs: dict[str, Run]  # by contender; the first is the baseline


def race(contenders: Sequence[Contender], heats: Sequence[Heat], repeats: int, device: str) -> Iterator[Result]:
    with progress_bar(description="Measuring", total=repeats * len(heats) * len(contenders), unit="run") as bar:
        for _ in range(repeats):
            for contender in contenders:
                contender.reset()
            for heat in heats:
                runs = {}
                for contender in contenders:
                    contender.wake()
                    with measuring_energy(device) as meter:
                        run = contender.decode(heat.requests)
                    runs[contender.name] = replace(run, joules=meter.joules)
                    bar.update()
                yield Result(heat.category, runs)


def engine_contender(name: str, engine: Engine, *, batch_size: int, **changes: Any) -> Contender:
    """Give each contender its own engine. They may share a runner: neither then reuses the other's cache."""

    def decode(requests: Sequence[Request]) -> Run:
        requests = [replace(request, settings=replace(request.settings, **changes)) for request in requests]
        answers, reading, decoding = {}, 0.0, 0.0
        mark = time.perf_counter()
        for token in engine.run(requests, batch_size=batch_size):
            elapsed = time.perf_counter() - mark
            mark += elapsed
            if token.request in answers:
                decoding += elapsed
            else:
                reading += elapsed
            answers[token.request] = token.completion
        done = [answers[request] for request in requests]
        counts = (sum(getattr(answer, count) for answer in done) for count in ("rounds", "drafted", "accepted"))
        return Run([answer.token_ids for answer in done], reading, decoding, *counts)

    def wake() -> None:
        for runner in filter(None, (engine.target, engine.assistant)):
            runner.last_user = None  # this overwrites the cache
            time_step(runner, start=0, width=1)

    return Contender(name, decode, engine.reset, wake)
