"""Qwen3.5 and Qwen3-Next: three gated DeltaNet layers to each attention layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from gaudi_spec.runners.torch.recurrent import ConvolutionCache, DeltaCache, Recurrence


class GatedDeltaNet(nn.Module):
    def __init__(self, layer: Any, recurrence: Recurrence) -> None:
        super().__init__()
        self.layer, self.activation = layer, ACT2FN[layer.activation]
        self.convolution = ConvolutionCache(recurrence, layer.conv1d)
        self.delta = DeltaCache(recurrence, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        layer = self.layer
        mixed, gates, betas, rates = self._project(hidden_states)
        mixed = self.activation(self.convolution.convolve(mixed)).float()
        queries, keys, values = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
        rates = nn.functional.softplus(rates.float() + layer.dt_bias)
        outputs = self.delta.attend(
            self._unit_heads(queries) * layer.head_k_dim**-0.5,
            self._unit_heads(keys),
            values.unflatten(-1, (-1, layer.head_v_dim)),
            log_decays=(-layer.A_log.float().exp() * rates)[..., None],
            betas=betas.sigmoid().float()[..., None],
        )
        gates = gates.reshape(-1, layer.head_v_dim)
        gated = layer.norm(outputs.reshape(gates.shape).to(gates.dtype), gates)
        return layer.out_proj(gated.reshape(*hidden_states.shape[:2], -1))

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """The convolution's input, the output's gates, and the inputs of beta and of the decay."""
        layer = self.layer
        return layer.in_proj_qkv(hidden), layer.in_proj_z(hidden), layer.in_proj_b(hidden), layer.in_proj_a(hidden)

    def _unit_heads(self, states: Tensor) -> Tensor:
        """Of length 1, and repeated for the value heads that share each: [batch, width, value heads, key size]."""
        heads = states.unflatten(-1, (-1, 1, self.layer.head_k_dim))
        heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6)
        return heads.expand(-1, -1, -1, self.layer.num_v_heads // self.layer.num_k_heads, -1).flatten(2, 3)


class FusedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next has two projections for the four, interleaved by key head."""

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        fused = self.layer.in_proj_qkvz(hidden), self.layer.in_proj_ba(hidden)
        *mixed, gates, betas, rates = self.layer.fix_query_key_value_ordering(*fused)
        return torch.cat([part.flatten(2) for part in mixed], dim=-1), gates, betas, rates
