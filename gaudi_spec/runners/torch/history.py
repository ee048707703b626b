"""From which slots each row can go on. The host keeps this, so that nothing is read back from the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.recurrent import CHECKPOINTS, Recurrence


class History:
    """For attention alone, which can go on from any slot."""

    @contextmanager
    def reading(self, windows: Sequence[Window]) -> Iterator[None]:
        """Around the steps that read these windows."""
        yield

    def reusable(self, row: int, length: int) -> int:
        return length

    def copy(self, source: int, row: int, length: int) -> None:
        """Whatever a `reusable` prefix has beside its keys and values."""

    def rehearse(self) -> None:
        """Make each kind of copy once, for a device that compiles them. Every row is then empty."""


class RecurrentHistory(History):
    """A row goes on from among its last drafts, or from a checkpoint."""

    def __init__(self, recurrence: Recurrence, rows: int, flush: Callable[[], None]) -> None:
        self._recurrence, self._flush = recurrence, flush
        self._starts = [range(0)] * rows  # where the next window may start, beside slot 0
        self._checkpoints: list[dict[int, int]] = [{} for _ in range(rows)]  # from a length to one of the row's places

    @contextmanager
    def reading(self, windows: Sequence[Window]) -> Iterator[None]:
        for window in windows:
            if window.start and window.start not in self._starts[window.row]:
                raise ValueError(f"row {window.row}'s recurrent state cannot go on from slot {window.start}")
        kept = [max(window.kept, self._starts[window.row].start if window.start else 0) for window in windows]
        for window in windows:
            self._starts[window.row] = range(0)  # a step that is interrupted leaves only some layers advanced
            if not window.start:
                self._checkpoints[window.row] = {}
        yield
        for window, first in zip(windows, kept, strict=True):
            self._starts[window.row] = range(first, window.end + 1)
            if window.checkpoint:
                self._save(window.row, window.end)

    def reusable(self, row: int, length: int) -> int:
        lengths = (*self._starts[row], *self._checkpoints[row])
        return max((known for known in lengths if known <= length), default=0)

    def copy(self, source: int, row: int, length: int) -> None:
        live, places = length in self._starts[source], self._checkpoints[source]
        shared = {known: place for known, place in places.items() if known <= length}
        self._starts[row] = range(0)
        if source != row:
            self._checkpoints[row] = {}
            for place in shared.values():
                self._transfer(source, place, row, place)
        self._checkpoints[row] = shared
        if source != row or not live:
            self._transfer(source, None if live else shared[length], row, None)
        self._starts[row] = range(length, length + 1)

    def rehearse(self) -> None:
        for source_place in (None, 0):
            for place in (None, 0):
                self._transfer(0, source_place, 0, place)
        self._starts, self._checkpoints = [range(0) for _ in self._starts], [{} for _ in self._checkpoints]

    def _save(self, row: int, length: int) -> None:
        places = self._checkpoints[row]
        if len(places) == CHECKPOINTS:
            del places[sorted(places)[1]]  # the earliest stays: it ends the system prompt, which many requests share
        place = min(set(range(CHECKPOINTS)) - set(places.values()))
        self._transfer(row, None, row, place)
        places[length] = place

    @torch.no_grad()
    def _transfer(self, source: int, source_place: int | None, row: int, place: int | None) -> None:
        """None stands for the row's live state. The indices are tensors, so that an HPU compiles each kind once."""
        origin, target = (
            torch.tensor([number if at is None else number * CHECKPOINTS + at]).to(self._recurrence.device)
            for number, at in ((source, source_place), (row, place))
        )
        self._flush()
        for state in self._recurrence.states:
            values = (state.live if source_place is None else state.saved).index_select(0, origin)
            (state.live if place is None else state.saved).index_copy_(0, target, values)
        self._flush()
