"""From which slots each row can go on. The host keeps this, so that nothing is read back from the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.checkpoints import CHECKPOINTS, LIVE, CheckpointedRows, Place
from gaudi_spec.runners.torch.recurrent import Recurrence


class History:
    """For attention alone, which can go on from any slot."""

    def reading(self, windows: Sequence[Window]) -> AbstractContextManager[None]:
        """Around the steps that read these windows."""
        return nullcontext()

    def reusable(self, index: int, length: int) -> int:
        return length

    def copy(self, source: int, index: int, length: int) -> None:
        """Whatever a `reusable` prefix has beside its keys and values."""

    def rehearse(self) -> None:
        """Make each kind of copy once, for a device that compiles them. It may overwrite row 0."""


class RecurrentHistory(CheckpointedRows, History):
    """A row goes on from among its last drafts, or from a checkpoint."""

    resumes_steps = False  # some layers' states would have advanced, and others not

    def __init__(self, recurrence: Recurrence, rows: int, flush: Callable[[], None]) -> None:
        super().__init__(rows)
        self._recurrence, self._flush = recurrence, flush

    def copy(self, source: int, index: int, length: int) -> None:
        self.copy_prefix(source, index, length)

    def rehearse(self) -> None:
        for source, to in ((LIVE, LIVE), (LIVE, 1), (1, LIVE)):
            self._copy(Place(source, 0), Place(to, 0), 0)

    def _earliest(self, window: Window) -> int:
        return window.kept

    @torch.no_grad()
    def _copy(self, source: Place, to: Place, length: int) -> None:
        origin, target = self.index(source), self.index(to)
        self._flush()
        for state in self._recurrence.states:
            values = (state.live if source.copy == LIVE else state.saved).index_select(0, origin)
            (state.live if to.copy == LIVE else state.saved).index_copy_(0, target, values)
        self._flush()

    def index(self, place: Place) -> Tensor:
        """A tensor, so that an HPU compiles each kind of copy once."""
        index = place.row if place.copy == LIVE else place.row * CHECKPOINTS + place.copy - 1
        return torch.tensor([index]).to(self._recurrence.device)
