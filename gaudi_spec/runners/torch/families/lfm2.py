"""LFM2 and LFM3: gated short convolutions among the attention layers."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from gaudi_spec.runners.torch.recurrent import ConvolutionCache, Recurrence


class ShortConvolution(nn.Module):
    def __init__(self, layer: Any, recurrence: Recurrence) -> None:
        super().__init__()
        self.layer = layer
        self.cache = ConvolutionCache(recurrence, layer.conv)

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        input_gate, output_gate, values = self.layer.in_proj(hidden_states).chunk(3, dim=-1)
        return self.layer.out_proj(output_gate * self.cache.convolve(input_gate * values))
