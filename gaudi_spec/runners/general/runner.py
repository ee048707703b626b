"""Windows in, one forward pass for each out. No row is ever padded, so none can change another's answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gaudi_spec.models.config import max_context, rope_switch, rope_type
from gaudi_spec.runners.base import Runner, Traits, Window
from gaudi_spec.runners.general.cache import NARROW, TextCache
from gaudi_spec.runners.general.row import CHECKPOINTS, GeneralRow
from gaudi_spec.runners.general.self_check import find_abilities
from gaudi_spec.runners.torch.runner import coarsest_precision
from gaudi_spec.runners.torch.twin import twin

_CHUNK = 256  # Mamba-2 pads a shorter one to this


class GeneralRunner(Runner):
    name = "general"

    def __init__(self, model: Any, *, drafts: bool = True) -> None:
        self._model = model = twin(model).eval()
        text, precision = model.config.get_text_config(), coarsest_precision(model)
        switch = rope_switch(text) if rope_type(text) == "longrope" else None
        can, self.why_no_drafts = find_abilities(model, precision)
        # LongRoPE goes by the longest position that it is shown, so it has to see a prompt whole.
        self._can = can = can._replace(chunks=can.chunks and not switch)
        drafts = drafts and can.windows
        self.max_context = max_context(text)
        self.weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self.description = f"{precision}, transformers' class and cache{'' if drafts else ', without drafts'}"
        self._rows: list[GeneralRow] = []

        cache = TextCache(model)
        with torch.no_grad():
            self.vocab_size, first = cache.read([1] * NARROW, 1).shape[-1], cache.nbytes
            cache.read([1] * (NARROW + 1), 0)
        self._token_bytes = cache.nbytes - first
        self._state_bytes = max(first - NARROW * self._token_bytes, 0)
        self.traits = Traits(
            _CHUNK,
            ragged=True,
            drafts=drafts,
            copies_prefix=can.chunks,
            checkpoints=can.chunks and not cache.keeps_every_token,
            rope_switch=switch,
        )

    def cache_bytes(self, rows: int, capacity: int) -> int:
        """The most that it can grow to."""
        states = 1 + CHECKPOINTS * self.traits.checkpoints + NARROW * self.traits.drafts
        return rows * (capacity * self._token_bytes + states * self._state_bytes)

    def reusable(self, row: int, length: int) -> int:
        return self._rows[row].reusable(length)

    def _allocate(self, rows: int, capacity: int) -> None:
        self._rows = [GeneralRow(self._model, self._can, self.traits.rope_switch) for _ in range(rows)]

    @torch.no_grad()
    def _step(self, windows: Sequence[Window]) -> Tensor:
        pieces = [piece for window in windows for piece in self._rows[window.row].read(window)]
        return torch.cat([torch.empty(0, self.vocab_size), *pieces])

    @torch.no_grad()
    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        self._rows[row].copy_prefix(self._rows[source], length)
