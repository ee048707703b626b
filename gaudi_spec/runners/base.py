"""The one interface to every device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

MAX_DRAFTS = 15  # so a verified window is at most 16 wide


class Window(NamedTuple):
    """Consecutive tokens of one row, read in one step."""

    row: int  # which sequence of the cache
    start: int  # the slot of the first token
    tokens: list[int]
    wanted: int  # logits for this many of the last positions; 0 for none
    long: bool = False  # the whole text is past `Runner.rope_switch`
    # Second choices, as (slot, token). Each is read as if it stood in that slot of the window, but is not stored.
    # Their logits follow the window's own.
    seconds: Sequence[tuple[int, int]] = ()


class Runner(ABC):
    """Executes one model on one device, over a KV cache of fixed capacity.

    A step writes each token at its slot, and a token sees the slots up to its own in its own row. Rejected
    drafts are simply overwritten later, so there is no rollback call.
    """

    name: str  # as in --runner
    description: str  # for the log, such as "int8, AVX2, 2 threads"
    vocab_size: int  # the width of the logits, and the bound on token ids
    max_context: int  # the longest text that the model can read
    weight_bytes: int
    chunk: int = 64  # the widest window; prompts are read in pieces of this size
    asynchronous: bool = False  # reading a value back stalls the device, as on an HPU
    width_invariant: bool = False  # a token's logits are the same bits in any window
    takes_seconds: bool = False  # it honours `Window.seconds`
    rope_switch: int | None = None  # a text longer than this is encoded with other RoPE factors (LongRoPE)
    compilations: int = 0  # grows whenever a step compiles or captures, so that its time is not trusted
    last_user: object = None  # engines may share a runner, and must not trust a cache that another has written
    rows: int = 0
    capacity: int = 0

    def reserve(self, rows: int, capacity: int) -> None:
        """Replace the cache by an empty one of `rows` by `capacity` slots."""
        self.rows = self.capacity = 0
        self._allocate(rows, capacity)
        self.rows, self.capacity = rows, capacity

    def step(self, windows: Sequence[Window], feed: Tensor | None = None) -> Tensor:
        """Read the windows and return the wanted logits, in order: float32 [positions, vocab_size].

        The caller owns the result. An asynchronous runner may pad it with further positions to keep shapes
        fixed. It also takes `feed`, token ids on its device, padded like the logits that they were chosen
        from: `feed[i]` stands for the single token of `windows[i]`.
        """
        if not windows or len({window.row for window in windows}) < len(windows):
            raise ValueError("a step takes at least one window, and at most one for each row")
        for row, start, tokens, wanted, _, seconds in windows:
            if not (0 <= row < self.rows and 0 <= start <= self.capacity - len(tokens)):
                raise ValueError(f"row {row}, slots {start}+{len(tokens)}: outside {self.rows} by {self.capacity}")
            if not (0 < len(tokens) <= self.chunk and 0 <= wanted <= min(len(tokens), MAX_DRAFTS + 1)):
                raise ValueError(f"cannot take {wanted} logits from a window of {len(tokens)} tokens")
            if not all(self.takes_seconds and start <= slot < start + len(tokens) for slot, _ in seconds):
                raise ValueError("a second choice needs a runner that takes them, and a slot of its window")
            ids = [*tokens, *(token for _, token in seconds)]
            if min(ids) < 0 or max(ids) >= self.vocab_size:
                raise ValueError(f"a token id is outside the vocabulary of {self.vocab_size}")
        if feed is not None and not self.asynchronous:
            raise ValueError("only an asynchronous runner takes a feed")
        return self._step(windows, feed)

    def size(self, widths: Sequence[int]) -> int:
        """The positions that a step with windows this wide computes, padding included."""
        return sum(widths)

    def warm_up(self) -> None:  # noqa: B027 - most runners have nothing to prepare
        """Compile or capture every shape that the reserved cache can need. May overwrite the cache."""

    def close(self) -> None:  # noqa: B027 - most runners hold only memory
        """Release threads, processes and devices."""

    @abstractmethod
    def cache_bytes(self, rows: int, capacity: int) -> int:
        """The memory that `reserve(rows, capacity)` takes."""

    @abstractmethod
    def _allocate(self, rows: int, capacity: int) -> None: ...

    @abstractmethod
    def _step(self, windows: Sequence[Window], feed: Tensor | None) -> Tensor: ...
