"""The one interface to every device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from gaudi_spec.runners.queue import Queue
    from gaudi_spec.runners.row_memory import RowMemory

MAX_DRAFTS = 15  # in a chain, and so the depth of a tree
MAX_TREE_SIZE = 31  # drafts


def power_of_two(number: int) -> int:
    """The least that is not smaller."""
    return 1 << (number - 1).bit_length()


def lanes_for(count: int, rows: int) -> int:
    """What a card pads `count` of a cache's rows to. It computes eight in the time of one."""
    return 1 if count == 1 else power_of_two(min(max(count, 8), rows))


def beam_for(lanes: int) -> int:
    """The nodes of each row that an assistant opens in one step on a card, where that many are nearly free."""
    return 8 if lanes == 1 else 4 if lanes <= 8 else 1


def ahead_for(lanes: int) -> int:
    """The tokens of each row that it reads ahead there, each with logits; 0 where the positions are too dear."""
    return max(beam_for(lanes), 4) if lanes <= 32 else 0


def unless_chain(parents: Sequence[int]) -> Sequence[int]:
    """For `Window.parents`, which every runner takes if they are empty."""
    return () if list(parents) == list(range(-1, len(parents) - 1)) else parents


class Window(NamedTuple):
    """Tokens that one step reads into consecutive slots of one row."""

    row: int  # which sequence of the cache
    start: int  # the slot of the first token
    tokens: list[int]
    wanted: int  # logits for this many of the last positions; 0 for none
    long: bool = False  # the whole text is past `Traits.rope_switch`
    # If the `drafts` are a tree: for each, the earlier one that it follows, or -1 for the last kept token. A draft
    # stands at its depth, and sees the kept slots and then its ancestors. Without `parents` they are a chain.
    parents: Sequence[int] = ()
    # How many of the row's last tokens, up to this window's end, are drafts. The next window may start anywhere among
    # them. All before them is kept, so a recurrent layer may fold it into its state.
    drafts: int = 0
    # Save the state at this window's end, so that a prefix of that length stays `reusable`. It has no drafts.
    checkpoint: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def kept(self) -> int:
        """The slots that no later window goes back into."""
        return self.end - self.drafts

    def positions(self) -> Sequence[int]:
        """Each token's place in its own text. It is its slot, except in a tree."""
        if not self.parents:
            return range(self.start, self.end)
        kept = self.kept
        return [kept + bits.bit_count() - 1 if bits else at for at, bits in enumerate(self.branches(), self.start)]

    def branches(self) -> list[int]:
        """For each token, the drafts from the root down to it, as bits: bit i is slot `kept` + i. 0 outside a tree."""
        bits: list[int] = []
        for at, parent in enumerate(self.parents):
            bits.append(1 << at | (bits[parent] if parent >= 0 else 0))
        return ([0] * len(self.tokens) + bits)[len(bits) :]


class Path(NamedTuple):
    """The drafts of a tree that were accepted."""

    row: int
    start: int  # the slot of the tree's first draft
    drafts: Sequence[int]  # from the root down, as `Window.parents` numbers them


class Pass(NamedTuple):
    """Windows that a runner reads in one launch."""

    windows: Sequence[Window]
    positions: int  # of its logits: those that the windows want, in their order, and then padding
    inputs: np.ndarray  # its part of a tape
    shape: Any = None  # the runner's own


@dataclass(frozen=True)
class Traits:
    """How a runner differs from the others, as far as the loop can tell."""

    chunk: int = 64  # the widest window; prompts are prefilled in pieces of this size
    ragged: bool = False  # windows of any widths share one pass, without padding
    accelerator: bool = False  # the cache is in the device's memory, and a chunk costs about as much as two tokens
    width_invariant: bool = False  # a token's logits are the same bits in any window
    drafts: bool = True  # it can take drafts back; otherwise every round is plain
    tree_size: int = 0  # the most drafts that may have `Window.parents`; 0 if it takes only chains
    copies_prefix: bool = True  # `copy_prefix` works between different rows
    checkpoints: bool = False  # only some prefixes are `reusable`, so it wants `Window.checkpoint`
    reads_capacity: bool = False  # every step pays for all the slots of a row, however few are used
    rope_switch: int | None = None  # a text longer than this is encoded with other RoPE factors (LongRoPE)


class Runner(ABC):
    """Executes one model on one device, over a cache of fixed capacity.

    A step writes each token at its slot, and a token sees the slots up to its own in its own row. A window starts at
    slot 0, or where the row's last one ended, or among that one's drafts: rejected drafts are simply overwritten. To
    start anywhere else, call `copy_prefix` first. To go on from a path in a tree, call `keep` first.
    """

    name: str  # as in --runner
    description: str  # for the log, such as "int8, AVX2, 2 threads"
    vocab_size: int  # the width of the logits, and the bound on token ids
    max_context: int  # the longest text that the model can read
    weight_bytes: int
    traits: Traits = Traits()
    compilations: int = 0  # grows whenever a step compiles or captures, so that its time is not trusted
    last_user: object = None  # engines may share a runner, and must not trust a cache that another has written
    sparse: bool = False  # set where most of the cache will stay empty, so that a CPU takes it in small pages
    rows: int = 0
    capacity: int = 0

    @property
    def step_bytes(self) -> int:
        """What a one-token step reads, the KV cache aside. With experts it is far less than the weights."""
        return self.weight_bytes

    @property
    def queue(self) -> Queue | None:
        """Only where reading back stalls the device. Such a runner can also `plan` steps and `launch` them."""
        return None

    def reserve(self, rows: int, capacity: int) -> None:
        """Replace the cache by an empty one of `rows` by `capacity` slots."""
        self.rows = self.capacity = 0
        self._allocate(rows, capacity)
        self.rows, self.capacity = rows, capacity

    def step(self, windows: Sequence[Window]) -> Tensor:
        """Read the windows and return the wanted logits, in order: float32 [positions, vocab_size], on the host."""
        self._check_all(windows, least_id=0)
        return self._step(windows)

    def keep(self, paths: Sequence[Path]) -> None:
        """Move each path to the first slots of its tree, as if it had been read as a chain."""
        if moved := [path for path in paths if path.drafts and path.drafts[-1] >= len(path.drafts)]:
            for row, start, drafts in moved:
                inside = 0 <= row < self.rows and 0 <= start < self.capacity - drafts[-1]
                if not (inside and list(drafts) == sorted({at for at in drafts if 0 <= at < self.traits.tree_size})):
                    raise ValueError(f"row {row} cannot hold a tree with the path {drafts} from slot {start}")
            self._keep(moved)

    def plan(self, windows: Sequence[Window]) -> list[Pass]:
        """The launches that make up a step. Tokens and parents may be placeholders (runners/tape.py)."""
        self._check_all(windows, least_id=-math.inf)
        return self._passes(windows)

    def launch(self, step: Pass, tape: Tensor, drafted: Tensor | None) -> tuple[Tensor, Tensor]:
        """Queue a pass whose inputs are next on the tape. A new tape takes over the record of `drafted`.

        Returns logits on the device, which a later launch overwrites, and the rest of the tape.
        """
        raise NotImplementedError

    def reusable(self, row: int, length: int) -> int:
        """The longest prefix of the row, of at most `length` slots that it has read, from which reading can go on."""
        return length

    def copy_prefix(self, source: int, row: int, length: int) -> None:
        """Make `row` hold a `reusable` prefix of `source`, and nothing after it. Within one row, this rewinds."""
        if not (0 <= source < self.rows and 0 <= row < self.rows and 0 < length == self.reusable(source, length)):
            raise ValueError(f"cannot copy {length} slots from row {source} to row {row}")
        if length > self.capacity or not (source == row or self.traits.copies_prefix):
            raise ValueError(f"this runner cannot copy {length} slots to another row")
        self._copy_prefix(source, row, length)

    def row_memory(self) -> RowMemory | None:
        """For a store of prefixes, if this runner can hand over what its rows hold."""
        return None

    def free_device_memory(self) -> int | None:
        """In bytes, if the cache is on a device that tells."""
        return None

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
    def _step(self, windows: Sequence[Window]) -> Tensor: ...

    @abstractmethod
    def _copy_prefix(self, source: int, row: int, length: int) -> None: ...

    def _keep(self, paths: Sequence[Path]) -> None:
        raise NotImplementedError

    def _passes(self, windows: Sequence[Window]) -> list[Pass]:
        raise NotImplementedError

    def _check_all(self, windows: Sequence[Window], least_id: float) -> None:
        if not windows or len({window.row for window in windows}) < len(windows):
            raise ValueError("a step takes at least one window, and at most one for each row")
        for window in windows:
            self._check(window, least_id)

    def _check(self, window: Window, least_id: float) -> None:
        row, start, tokens, wanted, _, parents, drafts, checkpoint = window
        width, end, most = len(tokens), start + len(tokens), self.traits.tree_size if parents else MAX_DRAFTS
        if not (0 <= row < self.rows and start >= 0 and end <= self.capacity):
            raise ValueError(f"row {row}, slots {start}+{width}: outside {self.rows} by {self.capacity}")
        if not (0 < width <= self.traits.chunk and 0 <= wanted <= width and wanted <= max(most, MAX_DRAFTS) + 1):
            raise ValueError(f"cannot take {wanted} logits from a window of {width} tokens")
        if not (0 <= drafts <= (0 if checkpoint else most) and drafts <= end):
            raise ValueError(f"this window cannot end in {drafts} drafts")
        if parents and not (len(parents) == drafts and all(least_id <= p + 1 <= at for at, p in enumerate(parents))):
            raise ValueError("each draft of a tree needs a parent before it")
        for token in tokens:  # quicker than min and max, for the few of a round
            if not least_id <= token < self.vocab_size:
                raise ValueError(f"a token id is outside the vocabulary of {self.vocab_size}")
