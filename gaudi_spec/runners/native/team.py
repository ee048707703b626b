"""Finds how many threads pay for a small model. With many, its steps are mostly joins."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from statistics import median
from time import perf_counter

_SMALL = 64 << 20  # bytes of weights for each thread. With more, a step is too long for its joins to matter
_WIDEST = 16  # a pass of more tokens has work for everyone
_TURNS = 7
_REST = 4096  # passes between two trials, since the machine's other work comes and goes
_AS_FAST = 1.02


class Team:
    """In a trial, the size in use takes turns with its double and its half, on real passes of like width.

    A loop of steps at the start would mislead: a small model would stay in the caches, from which its target drives it.
    """

    def __init__(self, threads: int, nbytes: int, clock: Callable[[], float] = perf_counter) -> None:
        halves = range(max(threads.bit_length() - 1, 1) if nbytes < _SMALL * threads else 1)
        self._sizes, self._clock = [threads >> times for times in halves], clock  # none is below two
        self._at = self._rest = 0
        self._open: defaultdict[object, list[float]] = defaultdict(list)  # the seconds of each shape's turn so far
        self._turns: list[list[float]] = []

    def run(self, count: int, wanted: int, step: Callable[[int], None]) -> None:
        """Call `step` with the number of threads for a pass of `count` tokens."""
        if count > _WIDEST or len(self._sizes) == 1:
            return step(self._sizes[0])
        if self._rest:
            self._rest -= 1
            return step(self._sizes[self._at])
        rivals = range(max(self._at - 1, 0), min(self._at + 2, len(self._sizes)))
        turn, start = self._open[count, wanted], self._clock()
        step(self._sizes[rivals[len(turn)]])
        turn.append(max(self._clock() - start, 1e-9))
        if len(turn) == len(rivals):
            self._turns.append(self._open.pop((count, wanted)))
        if len(self._turns) == _TURNS:
            self._choose(rivals)
        return None

    def _choose(self, rivals: range) -> None:
        shares = {at: median(turn[i] / sum(turn) for turn in self._turns) for i, at in enumerate(rivals)}
        best = max(at for at in rivals if shares[at] <= _AS_FAST * min(shares.values()))
        self._at, self._rest = best, _REST if best == self._at else 0
        self._open.clear()
        self._turns.clear()
