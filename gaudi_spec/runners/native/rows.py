"""The memory of a plan's caches, with checkpoints of those that forget."""

from __future__ import annotations

from collections.abc import Collection

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.checkpoints import CHECKPOINTS, LIVE, CheckpointedRows, Place
from gaudi_spec.runners.native.arena import allocate
from gaudi_spec.runners.native.caches import Cache


def rows_bytes(caches: Collection[Cache], rows: int, capacity: int) -> int:
    return sum(_copies(cache, capacity) * rows * cache.row_bytes(capacity) for cache in caches)


class Rows(CheckpointedRows):
    def __init__(self, caches: Collection[Cache], rows: int, capacity: int, sparse: bool = False) -> None:
        super().__init__(rows)
        self.capacity = capacity
        self._forgetful = [cache for cache in caches if cache.forgets(capacity)]
        rest = allocate(rows_bytes(caches, rows, capacity), sparse)
        self.memory = {}  # [copies, rows, bytes]
        for cache in caches:
            size = rows_bytes([cache], rows, capacity)
            self.memory[cache], rest = rest[:size].reshape(_copies(cache, capacity), rows, -1), rest[size:]

    def _earliest(self, window: Window) -> int:
        if not self._forgetful:
            return 0
        return max(cache.earliest(window, self.capacity) for cache in self._forgetful)

    def _copy(self, source: Place, to: Place, length: int) -> None:
        for cache, memory in self.memory.items():
            if len(memory) > 1:
                cache.copy(memory[source], memory[to], length, self.capacity)
            elif source.row != to.row:  # one that forgets nothing is its own checkpoint
                cache.copy(memory[LIVE, source.row], memory[LIVE, to.row], length, self.capacity)


def _copies(cache: Cache, capacity: int) -> int:
    return 1 + CHECKPOINTS * cache.forgets(capacity)
