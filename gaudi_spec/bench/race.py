"""The one race of plain against drafted decoding, for --compare, the benchmark, the demo page and the doctor.

Contenders take turns on each batch, since only ratios between neighbouring runs survive a noisy machine.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from gaudi_spec.bench.timing import Run, Stopwatch
from gaudi_spec.decoding.request import Request
from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.engine.statistics import ratio

Input = TypeVar("Input")


class Meter(Protocol):
    joules: float | None  # once its `with` block has ended


@dataclass(frozen=True)
class Contender(Generic[Input]):
    name: str
    decode: Callable[[Input], Run]
    prepare: Callable[[], object] = lambda: None  # called off the clock, before each run


class Difference(NamedTuple):
    sequence: int
    position: int  # among the new tokens, from 0


def race(
    contenders: Iterable[Contender[Input]],
    batch: Input,
    meter: Callable[[], AbstractContextManager[Meter | None]] = nullcontext,
) -> dict[str, Run]:
    """Each contender's run on the batch, by name. A run that is interrupted is the last."""
    runs = {}
    for contender in contenders:
        contender.prepare()
        with meter() as energy:
            run = contender.decode(batch)
        runs[contender.name] = replace(run, joules=energy.joules if energy else None)
        if run.interrupted:
            break
    return runs


def engine_contender(
    name: str, engine: BaseEngine, prepare: Callable[[], object], batch_size: int = 1, **changes: Any
) -> Contender[Sequence[Request]]:
    """`changes` are to the requests' settings. `prepare` must leave none of their prompts in the engine's cache."""

    def decode(requests: Sequence[Request]) -> Run:
        changed = (replace(request, settings=replace(request.settings, **changes)) for request in requests)
        numbers = {request: number for number, request in enumerate(changed)}
        stopwatch = Stopwatch(len(numbers), batch_size)
        for token in engine.run(list(numbers), batch_size=batch_size):
            stopwatch.add(numbers[token.request], token)
        return stopwatch.read()

    return Contender(name, decode, prepare)


def speedup(run: Run, baseline: Run) -> float:
    """Prefill included. It is a ratio of speeds, since texts that differ may differ in length."""
    return ratio(run.throughput, baseline.throughput)


def first_difference(run: Run, baseline: Run) -> Difference | None:
    """The same tokens end at the same place, so a text that differs does so before the shorter one ends."""
    for sequence, texts in enumerate(zip(run.token_ids, baseline.token_ids, strict=True)):
        for position, (ours, theirs) in enumerate(zip(*texts, strict=False)):
            if ours != theirs:
                return Difference(sequence, position)
    return None
