"""One prompt decoded twice, one run after the other, so that the two never share cores."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from gaudi_spec.bench.race import Contender, race
from gaudi_spec.bench.timing import Run, Stopwatch
from gaudi_spec.decoding.request import Request, Token

if TYPE_CHECKING:
    from gaudi_spec.engine.base import BaseEngine

_NAP_SECONDS = 0.5  # on some systems a signal does not end a wait


@dataclass
class Side:
    """One of the two runs. The decoding thread writes it while the page reads it."""

    request: Request
    tokens: list[Token] = field(default_factory=list)
    stopwatch: Stopwatch | None = None  # once it has started

    @property
    def finished(self) -> bool:
        return bool(self.tokens and self.tokens[-1].finish_reason)

    @property
    def run(self) -> Run:
        return self.stopwatch.read() if self.stopwatch else Run()


class Comparison:
    def __init__(self, request: Request, *, random_seed: bool = False, cramped: str | None = None) -> None:
        """`cramped` is what to say of a cut answer, if the context and not the chosen length is its limit."""
        self.plain = Side(replace(request, settings=replace(request.settings, num_assistant_tokens=0)))
        self.assisted = Side(request)
        self.random_seed = random_seed
        self.cramped = cramped
        self.over = False  # set by the worker, or by the page to cancel it
        self.advice: str | None = None

    @property
    def finished(self) -> bool:
        return self.plain.finished and self.assisted.finished


class Worker:
    """Runs comparisons in turn. The page only watches, so a slow browser does not change their times."""

    def __init__(self, engine: BaseEngine, capacity: int) -> None:
        self._engine = engine
        self._capacity = capacity
        self._queue: deque[Comparison] = deque()  # the first is running
        self._submitted = threading.Event()
        self.stopped = False
        engine.reserve(1, capacity)
        # The first steps page the weights in, and teach the planner what steps cost. Neither side should pay for that.
        engine.generate([0], max_new_tokens=12, ignore_eos=True, prompt_lookup=True)

    def submit(self, comparison: Comparison) -> None:
        self._queue.append(comparison)
        self._submitted.set()

    @property
    def pending(self) -> list[Comparison]:
        return [comparison for comparison in self._queue.copy() if not comparison.over]

    def ahead_of(self, comparison: Comparison) -> int:
        """How many others it has to wait for."""
        waiting = self.pending
        return waiting.index(comparison) if comparison in waiting else 0

    def run(self) -> None:
        try:
            while not self.stopped:
                if self._queue:
                    self._compare(self._queue[0])
                    self._queue.popleft()
                elif self._submitted.wait(_NAP_SECONDS):
                    self._submitted.clear()
        finally:
            self.stop()

    def stop(self) -> None:
        self.stopped = True

    def _compare(self, comparison: Comparison) -> None:
        sides = {"plain": comparison.plain, "assisted": comparison.assisted}
        # Without the reset, the second run would find the prompt in the cache.
        race(
            [Contender(name, partial(self._decode, side), self._engine.reset) for name, side in sides.items()],
            comparison,
        )
        comparison.advice = self._engine.advice()
        comparison.over = True

    def _decode(self, side: Side, comparison: Comparison) -> Run:
        """Step by step, since a long prompt gives no token for seconds, and Stop must not wait for one."""
        side.stopwatch = Stopwatch()
        with self._engine.session(1, self._capacity) as loop:
            loop.submit(side.request)
            while loop.busy and not (comparison.over or self.stopped):
                for token in loop.advance():
                    side.stopwatch.add(0, token)
                    side.tokens.append(token)
        return side.run
