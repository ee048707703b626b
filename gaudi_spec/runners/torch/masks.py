"""Which slots a token sees, for each kind of layer."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaudi_spec.models.config import attention_windows

CHUNKED = "chunked_attention"
_RECURRENT = ("linear_attention", "conv")


class Trees(NamedTuple):
    """The drafts of a step that has any with `Window.parents`."""

    kept: Tensor  # [batch]
    branches: Tensor  # [batch, width], as `Window.branches`

    def places(self, slots: Tensor, span: int) -> tuple[Tensor, Tensor]:
        """Each token's position, [batch, width], and the position at which it sees each slot, [batch, width, span].

        The drafts that are not its ancestors lie in its future.
        """
        keys, kept, bits = torch.arange(span, device=slots.device), self.kept[:, None, None], self.branches[..., None]
        drafted = (keys >= kept) & (bits > 0)
        own = (bits >> (keys - kept).clamp(0, 30) & 1) * drafted
        positions = kept - 1 + own.cumsum(-1)
        keys = torch.where(drafted, torch.where(own > 0, positions, span), keys)
        return torch.where(self.branches > 0, positions[..., -1], slots), keys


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
