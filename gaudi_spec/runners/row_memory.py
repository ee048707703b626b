"""A row's content as bytes on the host, so that a prefix can outlive its row."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np

BLOCK = 64  # slots


class RowMemory(Protocol):
    """Of the cache that is reserved now. All arrays are flat uint8.

    A block is what the layers that forget nothing hold of `BLOCK` slots, from a multiple of that. The state is what the
    other layers hold of a whole prefix.
    """

    block_bytes: int
    state_bytes: int

    def identity(self) -> object:
        """Its `repr` differs wherever the same text would give other bytes. It may read all the weights."""

    def read_block(self, row: int, start: int) -> np.ndarray: ...

    def write_block(self, row: int, start: int, block: np.ndarray) -> None:
        """The row is of no use until `resume`."""

    def read_state(self, row: int, length: int) -> np.ndarray:
        """Of a `reusable` prefix."""

    def resume(self, row: int, length: int, state: np.ndarray) -> None:
        """The row holds this prefix, whose blocks have been written, and nothing after it."""
