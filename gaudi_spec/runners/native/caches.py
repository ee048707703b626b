"""What each kind of mixer remembers of a row, as the kernels lay it out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from gaudi_spec.runners.base import MAX_TREE_SIZE, Window
from gaudi_spec.runners.checkpoints import CHECKPOINTS
from gaudi_spec.runners.native.abi import MAX_TOKENS, PAGE, PANEL, RECORDS, Format, round_up
from gaudi_spec.runners.row_memory import BLOCK


@dataclass(frozen=True)
class Cache(ABC):
    """A plan's name for one layer's cache. The defaults are for one that forgets as the text goes on."""

    layer: str

    @abstractmethod
    def row_bytes(self, capacity: int) -> int: ...

    def ring(self, capacity: int) -> int:
        """The kernels' `Op.ring`."""
        return 0

    def forgets(self, capacity: int) -> bool:
        """Whether going back far takes a checkpoint, which is a copy of the row's bytes."""
        return True

    def earliest(self, window: Window, capacity: int) -> int:
        """The first slot from which reading can go on after this window."""
        return window.kept

    def copy(self, source: np.ndarray, row: np.ndarray, length: int, capacity: int) -> None:
        """Give a row's bytes at least what another's hold of the first `length` slots."""
        row[:] = source

    def block(self, row: np.ndarray, start: int) -> np.ndarray:
        """A view of a row's bytes for `BLOCK` slots, if it forgets none."""
        raise NotImplementedError


@dataclass(frozen=True)
class KeysAndValues(Cache):
    """Pages of slots. A sliding layer's are a ring, where that and its checkpoints are smaller than the whole row."""

    kv_heads: int
    head_size: int
    window: int
    format: Format

    def row_bytes(self, capacity: int) -> int:
        return self.kv_heads * self.ring(capacity) * self._page_bytes

    def ring(self, capacity: int) -> int:
        return _pages(self.window + MAX_TOKENS - 1 if self.forgets(capacity) else capacity)

    def forgets(self, capacity: int) -> bool:
        seen = _pages(self.window + MAX_TOKENS - 1)  # a pass stores all its tokens before the first one attends
        return self.window > 0 and (1 + CHECKPOINTS) * seen < _pages(capacity)

    def earliest(self, window: Window, capacity: int) -> int:
        overwritten = window.end - self.ring(capacity) * PAGE
        return overwritten + self.window - 1 if overwritten > 0 else 0

    def copy(self, source: np.ndarray, row: np.ndarray, length: int, capacity: int) -> None:
        used = min(_pages(length), self.ring(capacity)) * self._page_bytes
        row.reshape(self.kv_heads, -1)[:, :used] = source.reshape(self.kv_heads, -1)[:, :used]

    def block(self, row: np.ndarray, start: int) -> np.ndarray:
        return row.reshape(self.kv_heads, -1, self._page_bytes)[:, _pages(start) : _pages(start + BLOCK)]

    @property
    def _page_bytes(self) -> int:
        return 2 * PAGE * round_up(self.head_size, PANEL) * (4 if self.format == Format.F32 else 2)  # keys, then values


@dataclass(frozen=True)
class ConvolutionInputs(Cache):
    """A ring of the latest slots: the drafts, and the taps before them."""

    channels: int
    taps: int

    def row_bytes(self, capacity: int) -> int:
        return 4 * self.ring(capacity) * self.channels

    def ring(self, capacity: int) -> int:
        return MAX_TREE_SIZE + self.taps - 1


@dataclass(frozen=True)
class DeltaState(Cache):
    """For each head, the state up to the kept tokens, and a record of each token after those."""

    heads: int
    key_size: int
    value_size: int

    def row_bytes(self, capacity: int) -> int:
        strips = (self.key_size + RECORDS) * round_up(self.value_size, PANEL)
        return 4 * self.heads * (PANEL + RECORDS + RECORDS * self.key_size + strips)


@dataclass(frozen=True)
class Features(Cache):
    """Floats for every slot: what a trained drafter reads of the target, or an indexer's keys."""

    size: int

    def row_bytes(self, capacity: int) -> int:
        return 4 * capacity * self.size

    def ring(self, capacity: int) -> int:
        return capacity

    def forgets(self, capacity: int) -> bool:
        return False

    def copy(self, source: np.ndarray, row: np.ndarray, length: int, capacity: int) -> None:
        row[: self.row_bytes(length)] = source[: self.row_bytes(length)]

    def block(self, row: np.ndarray, start: int) -> np.ndarray:
        return row[self.row_bytes(start) : self.row_bytes(start + BLOCK)]


def _pages(slots: int) -> int:
    return round_up(slots, PAGE) // PAGE
