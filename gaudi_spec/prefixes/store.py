"""Prefixes that outlive their rows: in memory, and on request on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from gaudi_spec.prefixes.folder import VERSION, Folder
from gaudi_spec.prefixes.ledger import Entry, Ledger
from gaudi_spec.prefixes.matching import Marks, account_of
from gaudi_spec.runners.base import Runner, Window
from gaudi_spec.runners.row_memory import BLOCK, RowMemory

_ENTRY_BYTES = 512  # counted for each entry beside its content
_LEAST_UNWRITTEN = 256 << 20
_LEAST_FROM_A_CARD = 1024  # tokens: reading back stalls a card, which reads a shorter text again in a few steps
# The least recently used goes first, but a long text is dear to read again. It counts as one request more recent for
# every so many of its tokens, up to a limit, so that it outlasts a flood of short ones but not for ever.
_TOKENS_A_REQUEST, _MOST_REQUESTS = 16, 256


class PrefixStore:
    """Bytes by key, for all of an engine's runners. Only the thread that decodes may use it."""

    def __init__(self, memory_bytes: int, folder: Path | None = None, folder_bytes: int = 0) -> None:
        self._data: dict[Entry, np.ndarray] = {}
        self.memory = Ledger(memory_bytes, self._data.pop)
        self.folder = Folder(folder, folder_bytes, max(memory_bytes, _LEAST_UNWRITTEN)) if folder else None
        self._shelves: dict[tuple[Runner, int, int], Shelf] = {}

    def __contains__(self, entry: Entry) -> bool:
        return entry in self.memory or bool(self.folder and entry in self.folder.ledger)

    def shelf(self, runner: Runner) -> Shelf | None:
        """The runner's share, if it can have one. Its rows must hold nothing, as they may be overwritten."""
        if runner.capacity < BLOCK or runner.row_memory() is None:
            return None
        if (shape := (runner, runner.rows, runner.capacity)) not in self._shelves:
            self._shelves[shape] = Shelf(self, runner, len(self._shelves))
        return self._shelves[shape]

    def offer(self, entry: Entry, size: int, rank: float, depth: int, read: Callable[[], np.ndarray]) -> None:
        """`read` is called only if the bytes are lacking somewhere, and there is room for them."""
        data = self._data.get(entry)
        if entry in self.memory:
            self.memory.promote(entry, rank)
        elif self.memory.admit(entry, size + _ENTRY_BYTES, rank):
            try:
                data = self._data[entry] = read()
            except BaseException:
                self.memory.remove(entry)
                raise
        if self.folder and entry in self.folder.ledger:
            if self.folder.ledger.promote(entry, rank):
                self.folder.touch(entry, depth)
        elif self.folder and self.folder.admit(entry, size, rank):
            self.folder.put(entry, read() if data is None else data, depth)

    def get(self, entry: Entry, size: int) -> np.ndarray | None:
        """None if its file has gone or is damaged. It is then no longer in the store."""
        if entry in self.memory:
            return self._data[entry]
        return self.folder.get(entry, size) if self.folder and entry in self.folder.ledger else None

    def close(self) -> None:
        """Finish the writes, and give the memory back."""
        if self.folder:
            self.folder.close()
        self._data.clear()
        self.memory, self.folder = Ledger(0, self._data.pop), None


class Shelf:
    """Moves one runner's prefixes between its rows and the store.

    A block is stored under the mark at its end. A runner with a state can go on only from a checkpoint, which is stored
    under its own mark, with the unfinished block that it ends in.
    """

    def __init__(self, store: PrefixStore, runner: Runner, number: int) -> None:
        self._store, self._runner = store, runner
        self.requests = 0  # the clock by which entries age
        identity: object = number
        if store.folder or runner.traits.accelerator:
            probe = self._probe()
            identity = (VERSION, self._memory.identity(), probe) if store.folder else number
        self._model = hashlib.sha256(repr(identity).encode()).digest()

    @property
    def _memory(self) -> RowMemory:
        memory = self._runner.row_memory()
        assert memory
        return memory

    def known(self, marks: Marks) -> int:
        """How many of a text's first tokens have their blocks in the store."""
        length = 0
        while length + BLOCK in marks.keys and self._entry(marks, length + BLOCK) in self._store:
            length += BLOCK
        return length

    def reach(self, marks: Marks, most: int) -> int:
        """The longest prefix that `load` can give."""
        known, most = self.known(marks), min(most, self._runner.capacity // BLOCK * BLOCK)
        if not self._memory.state_bytes:
            return min(known, most)
        ends = (end for end in reversed(marks.keys) if BLOCK <= end <= most and end < known + BLOCK)
        return next((end for end in ends if self._entry(marks, end, state=True) in self._store), 0)

    def load(self, row: int, marks: Marks, length: int, held: int) -> bool:
        """Make a row hold a prefix of which it has `held` tokens. If that fails, the row is spoilt and `reach` less."""
        memory, state = self._memory, np.empty(0, np.uint8)
        blocks = length // BLOCK if memory.state_bytes else -(-length // BLOCK)
        for start in range(held - held % BLOCK, blocks * BLOCK, BLOCK):
            if (block := self._get(marks, start + BLOCK, memory.block_bytes)) is None:
                return False
            memory.write_block(row, start, block)
        if memory.state_bytes:
            if (checkpoint := self._get(marks, length, _checkpoint_bytes(memory, length), state=True)) is None:
                return False
            state, block = np.split(checkpoint, [memory.state_bytes])
            if length % BLOCK:
                memory.write_block(row, blocks * BLOCK, block)
        memory.resume(row, length, state)
        return True

    def save(self, row: int, marks: Marks, read: int, checkpoints: Iterable[int]) -> None:
        """Offer what the row has `read` of its text."""
        memory, runner = self._memory, self._runner
        if runner.traits.accelerator and read < _LEAST_FROM_A_CARD:
            return
        states = sorted(
            {end for end in checkpoints if end >= BLOCK and end in marks.keys} if memory.state_bytes else ()
        )
        read = min(read, runner.capacity // BLOCK * BLOCK, max(states, default=0) if memory.state_bytes else read)
        for end in range(BLOCK, read + 1, BLOCK):
            self._offer(marks, end, memory.block_bytes, partial(memory.read_block, row, end - BLOCK))
        for end in states:
            if end <= read and runner.reusable(row, end) == end:
                reading = partial(_read_checkpoint, memory, row, end)
                self._offer(marks, end, _checkpoint_bytes(memory, end), reading, state=True)

    def _get(self, marks: Marks, end: int, size: int, state: bool = False) -> np.ndarray | None:
        if (data := self._store.get(self._entry(marks, end, state), size)) is not None:
            self._offer(marks, end, size, lambda: data, state)
        return data

    def _offer(self, marks: Marks, end: int, size: int, read: Callable[[], np.ndarray], state: bool = False) -> None:
        """A block ranks just above all that follows it in its text, which is of no use without it."""
        depth = end // BLOCK + state
        rank = self.requests + min(next(reversed(marks.keys)) // _TOKENS_A_REQUEST, _MOST_REQUESTS) + 1 / (1 + depth)
        self._store.offer(self._entry(marks, end, state), size, rank, depth, read)

    def _entry(self, marks: Marks, end: int, state: bool = False) -> Entry:
        account = hashlib.sha256(account_of(marks.scope.owner).encode()).hexdigest()[:8]
        return Entry(account, hashlib.sha256(self._model + marks.keys[end] + bytes([state])).digest())

    def _probe(self) -> bytes:
        """A hash of what the runner makes of a fixed text, which catches what its identity may miss.

        It also makes each kind of copy once, for a device that compiles them.
        """
        runner, memory = self._runner, self._memory
        tokens = [(7 + 37 * at) % runner.vocab_size for at in range(BLOCK)]
        for start in range(0, BLOCK, runner.traits.chunk):
            some = tokens[start : start + runner.traits.chunk]
            logits = runner.step([Window(0, start, some, 1, checkpoint=runner.traits.checkpoints)])
        block, state = memory.read_block(0, 0), memory.read_state(0, BLOCK)
        memory.write_block(0, 0, block)
        memory.resume(0, BLOCK, state)
        return hashlib.sha256(logits.numpy().tobytes() + block.tobytes()).digest()


def _checkpoint_bytes(memory: RowMemory, length: int) -> int:
    return memory.state_bytes + (memory.block_bytes if length % BLOCK else 0)


def _read_checkpoint(memory: RowMemory, row: int, length: int) -> np.ndarray:
    state, unfinished = memory.read_state(row, length), length % BLOCK
    return np.concatenate([state, memory.read_block(row, length - unfinished)]) if unfinished else state
