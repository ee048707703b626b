"""The rows of the native cache as blocks and states."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gaudi_spec.runners.checkpoints import LIVE, Place
from gaudi_spec.runners.native.rows import Rows


class NativeRowMemory:
    def __init__(self, rows: Rows, model: Callable[[], object]) -> None:
        """`model` identifies the weights, the plan and the kernels."""
        self._rows, self._model = rows, model
        self._whole = [cache for cache in rows.memory if not cache.forgets(rows.capacity)]
        self._forgetful = [cache for cache in rows.memory if cache.forgets(rows.capacity)]
        self.block_bytes = sum(part.size for part in self._block(0, 0))
        self.state_bytes = sum(part.size for part in self._state(Place(LIVE, 0)))

    def identity(self) -> object:
        return self._model(), self._forgetful, self.block_bytes, self.state_bytes

    def read_block(self, row: int, start: int) -> np.ndarray:
        return _gather(self._block(row, start))

    def write_block(self, row: int, start: int, block: np.ndarray) -> None:
        _scatter(block, self._block(row, start))

    def read_state(self, row: int, length: int) -> np.ndarray:
        return _gather(self._state(self._rows.holder(row, length)))

    def resume(self, row: int, length: int, state: np.ndarray) -> None:
        _scatter(state, self._state(Place(LIVE, row)))
        self._rows.resume(row, length, earliest=length if self._forgetful else 0)

    def _block(self, row: int, start: int) -> list[np.ndarray]:
        return [cache.block(self._rows.memory[cache][LIVE, row], start) for cache in self._whole]

    def _state(self, place: Place) -> list[np.ndarray]:
        return [self._rows.memory[cache][place] for cache in self._forgetful]


def _gather(parts: Sequence[np.ndarray]) -> np.ndarray:
    data, start = np.empty(sum(part.size for part in parts), np.uint8), 0
    for part in parts:
        data[start : start + part.size].reshape(part.shape)[...] = part
        start += part.size
    return data


def _scatter(data: np.ndarray, parts: Sequence[np.ndarray]) -> None:
    start = 0
    for part in parts:
        part[...] = data[start : start + part.size].reshape(part.shape)
        start += part.size
