"""The memory of a plan's caches, and the slots from which each row can go on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.native.arena import allocate
from gaudi_spec.runners.native.caches import CHECKPOINTS, Cache

_LIVE = 0  # the copy that the kernels use; the others are checkpoints


class _Checkpoint(NamedTuple):
    copy: int
    earliest: int


@dataclass
class _Row:
    """Reading can go on from any slot between `earliest` and `end`, and from the checkpoints."""

    earliest: int = 0
    end: int = 0
    checkpoints: dict[int, _Checkpoint] = field(default_factory=dict)  # by length

    def reaches(self, slot: int) -> bool:
        return self.earliest <= slot <= self.end

    def cut(self, length: int) -> None:
        self.end = length
        self.checkpoints = {at: checkpoint for at, checkpoint in self.checkpoints.items() if at <= length}


def rows_bytes(caches: Collection[Cache], rows: int, capacity: int) -> int:
    return sum(_copies(cache, capacity) * rows * cache.row_bytes(capacity) for cache in caches)


class Rows:
    def __init__(self, caches: Collection[Cache], rows: int, capacity: int) -> None:
        self._capacity, self._rows = capacity, [_Row() for _ in range(rows)]
        self._forgetful = [cache for cache in caches if cache.forgets(capacity)]
        rest = allocate(rows_bytes(caches, rows, capacity))
        self.memory = {}  # [copies, rows, bytes]
        for cache in caches:
            size = rows_bytes([cache], rows, capacity)
            self.memory[cache], rest = rest[:size].reshape(_copies(cache, capacity), rows, -1), rest[size:]

    @contextmanager
    def reading(self, windows: Sequence[Window]) -> Iterator[None]:
        """Surrounds a step. If that is interrupted, its rows keep only what it cannot have spoilt."""
        for window in windows:
            if window.start and not self._rows[window.row].reaches(window.start):
                raise ValueError(f"row {window.row} cannot go on from slot {window.start}: copy a reusable prefix")
        for window in windows:
            row = self._rows[window.row]
            row.cut(window.start)
            earliest = (cache.earliest(window, self._capacity) for cache in self._forgetful)
            row.earliest = max(row.earliest if window.start else 0, max(earliest, default=0))
        yield
        for window in windows:
            self._rows[window.row].end = window.end
            if window.checkpoint:
                self._save(window.row)

    def reusable(self, index: int, length: int) -> int:
        row = self._rows[index]
        length = min(length, row.end)
        usable = (min(length, at) for at, checkpoint in row.checkpoints.items() if checkpoint.earliest <= length)
        return length if row.reaches(length) else max(usable, default=0)

    def copy_prefix(self, source: int, index: int, length: int) -> None:
        origin, row = self._rows[source], self._rows[index]
        copy, earliest = _LIVE, origin.earliest
        if not origin.reaches(length):
            copy, earliest = next(c for at, c in origin.checkpoints.items() if c.earliest <= length <= at)
        row.cut(length if source == index else 0)
        row.earliest = length + 1  # nothing is in reach until the copy is whole
        for cache, memory in self.memory.items():
            origin_copy = copy if len(memory) > 1 else _LIVE
            if (origin_copy, source) != (_LIVE, index):
                self._copy(cache, (origin_copy, source), (_LIVE, index), length)
        row.earliest, row.end = earliest, length
        if (copy, source) != (_LIVE, index):
            self._save(index)

    def _save(self, index: int) -> None:
        """Keeps the first checkpoint, which is the system prompt's, and the latest ones."""
        row = self._rows[index]
        if row.end in row.checkpoints or not self._forgetful:
            return
        if len(row.checkpoints) == CHECKPOINTS:
            del row.checkpoints[sorted(row.checkpoints)[1]]
        copy = min({*range(1, 1 + CHECKPOINTS)} - {checkpoint.copy for checkpoint in row.checkpoints.values()})
        for cache in self._forgetful:
            self._copy(cache, (_LIVE, index), (copy, index), row.end)
        row.checkpoints[row.end] = _Checkpoint(copy, row.earliest)

    def _copy(self, cache: Cache, source: tuple[int, int], to: tuple[int, int], length: int) -> None:
        cache.copy(self.memory[cache][source], self.memory[cache][to], length, self._capacity)


def _copies(cache: Cache, capacity: int) -> int:
    return 1 + CHECKPOINTS * cache.forgets(capacity)
