"""Which slots a token sees, for each kind of layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gaudi_spec.models.config import attention_windows

CHUNKED = "chunked_attention"
_RECURRENT = ("linear_attention", "conv")


class Masks:
    def __init__(self, text: Any, dtype: torch.dtype) -> None:
        windows = attention_windows(text)
        self.windows = {kind: window for kind, window in windows.items() if kind not in _RECURRENT}
        self._unmasked = {kind: None for kind in windows if kind in _RECURRENT}
        self._chunk = text.attention_chunk_size if CHUNKED in windows else None
        self._dtype = dtype

    def build(self, positions: Tensor, slots: Tensor) -> Any:
        """Additive, [batch, 1, width, slots]. A model with several kinds of attention gets one for each."""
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
