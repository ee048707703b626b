"""One prompt decoded twice, one run after the other, so that the two never share cores."""

from __future__ import annotations

import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from gaudi_spec.decoding.request import Request, Token

if TYPE_CHECKING:
    from gaudi_spec.engine.engine import Engine

_NAP_SECONDS = 0.5  # on some systems a signal does not end a wait


@dataclass
class Lane:
    """One of the two runs. The decoding thread writes it while the page reads it."""

    request: Request
    tokens: list[Token] = field(default_factory=list)
    started: bool = False
    seconds: float = 0.0  # from the start, the prompt included, to the latest token

    @property
    def finished(self) -> bool:
        return bool(self.tokens and self.tokens[-1].finish_reason)

    @property
    def tokens_per_second(self) -> float:
        return len(self.tokens) / self.seconds if self.seconds else 0.0


class Race:
    def __init__(self, request: Request) -> None:
        self.plain = Lane(replace(request, settings=replace(request.settings, num_assistant_tokens=0)))
        self.assisted = Lane(request)
        self.cancelled = False
        self.over = threading.Event()
        self.advice: str | None = None

    @property
    def finished(self) -> bool:
        return self.plain.finished and self.assisted.finished

    @property
    def speedup(self) -> float:
        """Of the speeds, since texts that differ may differ in length."""
        return self.assisted.tokens_per_second / self.plain.tokens_per_second

    @property
    def first_difference(self) -> int | None:
        pairs = zip(self.plain.tokens, self.assisted.tokens, strict=False)  # the same tokens end at the same place
        return next((place for place, (one, other) in enumerate(pairs) if one.id != other.id), None)


class Track:
    """Runs races in turn. The page only watches, so a slow browser does not change their times."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self._engine = engine
        self._entries: SimpleQueue[Race] = SimpleQueue()
        self.stopped = False
        engine.reserve(1, capacity)
        # The first steps page the weights in, and teach the pacer what steps cost. No lane should pay for that.
        engine.generate([0], max_new_tokens=12, ignore_eos=True, prompt_lookup=True)

    def enter(self, race: Race) -> None:
        self._entries.put(race)

    def run(self) -> None:
        try:
            while not self.stopped:
                with suppress(Empty):
                    self._run_race(self._entries.get(timeout=_NAP_SECONDS))
        finally:
            self.stop()

    def stop(self) -> None:
        self.stopped = True

    def _run_race(self, race: Race) -> None:
        for lane in (race.plain, race.assisted):
            if not (race.cancelled or self.stopped):
                self._run_lane(race, lane)
        race.advice = self._engine.advice()
        race.over.set()

    def _run_lane(self, race: Race, lane: Lane) -> None:
        self._engine.reset()  # or the second run would find the prompt in the cache
        lane.started, began = True, time.perf_counter()
        tokens: Any = self._engine.run([lane.request])
        with closing(tokens):
            for token in tokens:
                lane.seconds = time.perf_counter() - began
                lane.tokens.append(token)
                if race.cancelled or self.stopped:
                    break
