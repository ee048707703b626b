"""For a cache that forgets as the text goes on: from which slots each row can go on, and which checkpoints it keeps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gaudi_spec.runners.base import Window

CHECKPOINTS = 4  # in each row
LIVE = 0  # the copy of a row that steps use; copies 1 to CHECKPOINTS are its checkpoints


class Place(NamedTuple):
    copy: int
    row: int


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

    def copy_with(self, length: int) -> _Checkpoint:
        """The one from which reading can go on at this reusable slot."""
        if self.reaches(length):
            return _Checkpoint(LIVE, self.earliest)
        return next(one for at, one in self.checkpoints.items() if one.earliest <= length <= at)

    def cut(self, length: int) -> None:
        self.end = length
        if self.checkpoints:
            self.checkpoints = {at: checkpoint for at, checkpoint in self.checkpoints.items() if at <= length}


class CheckpointedRows(ABC):
    """The bookkeeping, on the host. A runner's subclass has the memory."""

    resumes_steps = True  # whether a row can go on from its window's start after a step that was interrupted

    def __init__(self, rows: int) -> None:
        self._rows = [_Row() for _ in range(rows)]

    @contextmanager
    def reading(self, windows: Sequence[Window]) -> Iterator[None]:
        """Surrounds a step. If that is interrupted, its rows keep only what it cannot have spoilt."""
        for window in windows:
            if window.start and not self._rows[window.row].reaches(window.start):
                raise ValueError(f"row {window.row} cannot go on from slot {window.start}: copy a reusable prefix")
        begun = []
        for window in windows:
            row = self._rows[window.row]
            slot = max(row.earliest if window.start else 0, self._earliest(window))
            row.cut(window.start)
            row.earliest = slot if self.resumes_steps else window.end
            begun.append((row, window, slot))
        yield
        for row, window, slot in begun:
            row.earliest, row.end = slot, window.end
            if window.checkpoint:
                self._save(window.row)

    def reusable(self, index: int, length: int) -> int:
        row = self._rows[index]
        length = min(length, row.end)
        usable = (min(length, at) for at, checkpoint in row.checkpoints.items() if checkpoint.earliest <= length)
        return length if row.reaches(length) else max(usable, default=0)

    def copy_prefix(self, source: int, index: int, length: int) -> None:
        """The row gets a checkpoint at the prefix's end too, unless it has only rewound."""
        row, (copy, earliest) = self._rows[index], self._rows[source].copy_with(length)
        row.cut(length if source == index else 0)
        if (copy, source) != (LIVE, index):
            row.earliest = length + 1  # nothing is in reach until the copy is whole
            self._copy(Place(copy, source), Place(LIVE, index), length)
            row.earliest, row.end = earliest, length
            self._save(index)

    def holder(self, index: int, length: int) -> Place:
        """Where the state of a reusable prefix is."""
        return Place(self._rows[index].copy_with(length).copy, index)

    def resume(self, index: int, length: int, earliest: int) -> None:
        """The row's live copy has been given a prefix from elsewhere."""
        self._rows[index] = _Row(earliest, length)
        self._save(index)

    def _save(self, index: int) -> None:
        """Keeps the first checkpoint, which is the system prompt's, and the latest ones."""
        row = self._rows[index]
        if row.end in row.checkpoints:
            return
        if len(row.checkpoints) == CHECKPOINTS:
            del row.checkpoints[sorted(row.checkpoints)[1]]
        copy = min({*range(1, 1 + CHECKPOINTS)} - {checkpoint.copy for checkpoint in row.checkpoints.values()})
        self._copy(Place(LIVE, index), Place(copy, index), row.end)
        row.checkpoints[row.end] = _Checkpoint(copy, row.earliest)

    @abstractmethod
    def _earliest(self, window: Window) -> int:
        """The first slot from which reading can go on after this window."""

    @abstractmethod
    def _copy(self, source: Place, to: Place, length: int) -> None: ...
