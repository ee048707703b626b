"""Which slots a token sees, for each kind of layer."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaudi_spec.models.config import attention_windows
from gaudi_spec.runners.base import MAX_DRAFTS

_FUTURE = 1 << 30
CHUNKED = "chunked_attention"
_RECURRENT = ("linear_attention", "conv")


class Trees(NamedTuple):
    """The drafts of a step that may have some with `Window.parents`."""

    kept: Tensor  # [batch]; a chain counts as kept
    parents: Tensor  # [batch, drafts], from 1; the root is 0

    def places(self, slots: Tensor, keys: Tensor, lanes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's position, [batch, width], and the position at which it sees each of the slots `keys`.

        Those are [span], and give [batch, width, span]; or they are pages [N, PAGE] of these `lanes`, and give
        [N, width, PAGE]. The drafts that are not a token's ancestors lie in its future.
        """
        count, kept = self.parents.shape[1], self.kept[:, None]
        numbers = torch.arange(1, count + 1, device=slots.device)
        reach = ((self.parents[..., None] == numbers) | (numbers[:, None] == numbers)).float()
        for _ in range(MAX_DRAFTS.bit_length()):  # each product doubles the generations
            reach = reach @ reach
        ancestors = reach > 0  # [batch, draft, ancestor], itself included
        depths = ancestors.int().sum(-1) + (kept - 1)
        own = (slots - kept).clamp(0, count - 1)
        seen = torch.where(ancestors, depths[:, None], _FUTURE).gather(1, own[..., None].expand(-1, -1, count))
        if lanes is not None:
            seen, keys = seen.index_select(0, lanes), keys[:, None]
        offsets = keys - (kept if lanes is None else kept.index_select(0, lanes))[..., None]
        drafts = offsets.clamp(0, count - 1)
        keys = torch.where(drafts == offsets, seen.gather(2, drafts.expand(-1, slots.shape[1], -1)), keys)
        return torch.where(slots < kept, slots, depths.gather(1, own)), keys


class Masks:
    def __init__(self, text: Any, dtype: torch.dtype) -> None:
        windows = attention_windows(text)
        self.windows = {kind: window for kind, window in windows.items() if kind not in _RECURRENT}
        self._unmasked = {kind: None for kind in windows if kind in _RECURRENT}
        self._chunk = text.attention_chunk_size if CHUNKED in windows else None
        self._dtype = dtype

    def build(self, positions: Tensor, slots: Tensor) -> Any:
        """Additive, [batch, 1, width, slots], from the slots' positions. Each kind of attention gets its own."""
        masks = {kind: self._mask(kind, positions[:, None, :, None], slots) for kind in self.windows}
        return {**masks, **self._unmasked} if len(masks) > 1 else next(iter(masks.values()))

    def _mask(self, kind: str, positions: Tensor, slots: Tensor) -> Tensor:
        distances = positions - slots
        hidden = distances < 0
        if kind == CHUNKED and self._chunk:
            hidden = hidden | (distances > positions % self._chunk)
        elif window := self.windows[kind]:
            hidden = hidden | (distances >= window)
        return hidden.to(self._dtype) * torch.finfo(self._dtype).min
