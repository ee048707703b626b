"""Llama 4. Its chunked attention is only a mask, which the step builds.

transformers' class takes the temperature of its layers without RoPE from the cache's length, which rows at different
slots do not share. It also rotates with complex numbers, which an HPU lacks. So both move behind the projections.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_spec.runners.torch.angles import within_a_turn
from gaudi_spec.runners.torch.experts import route_llama4_experts


def adapt_llama4(model: Any) -> None:
    positions = model.rotary_emb = _Positions(model.rotary_emb)
    for layer in model.layers:
        attention = layer.self_attn
        if attention.use_rope:
            attention.q_proj.register_forward_hook(positions.rotate)
            attention.k_proj.register_forward_hook(positions.rotate)
        elif attention.attn_temperature_tuning:
            attention.q_proj.register_forward_hook(
                partial(positions.sharpen, attention.floor_scale, attention.attn_scale)
            )
        attention.use_rope = attention.attn_temperature_tuning = False
        if layer.is_moe_layer:
            route_llama4_experts(layer.feed_forward)


class _Positions(nn.Module):
    """Stands for the rotary embedding, which the model calls once a step, and keeps what the layers need."""

    positions: Tensor  # [batch, width, 1]
    cos: Tensor  # [batch, width, 1, pairs]
    sin: Tensor

    def __init__(self, rope: Any) -> None:
        super().__init__()
        self.rope = rope

    def forward(self, _: Tensor, position_ids: Tensor) -> None:
        self.positions = position_ids[..., None].float()
        angles = within_a_turn(self.positions[..., None] * self.rope.inv_freq.float())
        self.cos, self.sin = angles.cos() * self.rope.attention_scaling, angles.sin() * self.rope.attention_scaling

    def rotate(self, _: nn.Module, __: Any, states: Tensor) -> Tensor:
        real, imaginary = states.float().unflatten(-1, (-1, self.cos.shape[-1], 2)).unbind(-1)
        turned = [real * self.cos - imaginary * self.sin, real * self.sin + imaginary * self.cos]
        return torch.stack(turned, dim=-1).flatten(2).to(states.dtype)

    def sharpen(self, period: int, strength: float, _: nn.Module, __: Any, queries: Tensor) -> Tensor:
        return (queries * (((self.positions + 1) / period).floor().log1p() * strength + 1)).to(queries.dtype)
