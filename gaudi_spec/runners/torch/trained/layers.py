"""The Llama and Qwen layers of EAGLE-3, DFlash and PARD, in parts that those put together in their own ways.

They are not transformers' classes, which optimum-habana replaces, and which take keys only from their own input.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from gaudi_spec.models.config import rope_parameters, rope_type
from gaudi_spec.models.trained.spec import Sight

Angles = tuple[Tensor, Tensor]  # cosines and sines, [batch, 1, width, pairs of channels]


class Norm(nn.Module):
    def __init__(self, size: int, config: Any) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(size)), config.rms_norm_eps

    def forward(self, states: Tensor) -> Tensor:
        exact = states.float()
        return self.weight * (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + self.eps)).to(states.dtype)


class DrafterRope(nn.Module):
    frequencies: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        parameters = {**vars(config), **rope_parameters(config)}
        size = int(config.head_dim * (parameters.get("partial_rotary_factor") or 1))
        with torch.device("cpu"):  # they are in no checkpoint
            if (kind := rope_type(config)) == "default":
                frequencies, self.gain = parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size), 1.0
            else:
                frequencies, self.gain = ROPE_INIT_FUNCTIONS[kind](config, None)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Angles:
        angles = positions[:, None, :, None].float() * self.frequencies
        return (angles.cos() * self.gain).to(dtype), (angles.sin() * self.gain).to(dtype)


class DrafterAttention(nn.Module):
    def __init__(self, config: Any, inputs: int) -> None:
        super().__init__()
        qwen2 = config.model_type == "qwen2"
        self.size, bias = config.head_dim, qwen2 or config.attention_bias
        queries, keys = config.num_attention_heads * self.size, config.num_key_value_heads * self.size
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(inputs, size, bias) for size in (queries, keys, keys))
        self.o_proj = nn.Linear(queries, config.hidden_size, bias and not qwen2)
        normed = config.model_type == "qwen3"
        self.q_norm, self.k_norm = (Norm(self.size, config) if normed else nn.Identity() for _ in "qk")

    def keys_and_values(self, states: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        """Each is [batch, heads, width, head size]."""
        return _turn(self.k_norm(self._heads(self.k_proj(states))), angles), self._heads(self.v_proj(states))

    def forward(self, states: Tensor, angles: Angles, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        queries = _turn(self.q_norm(self._heads(self.q_proj(states))), angles) * self.size**-0.5
        batch, heads, width, size = queries.shape
        # The heads that share keys go side by side, so that the cache is not repeated for each.
        scores = queries.reshape(batch, keys.shape[1], -1, size) @ keys.mT
        shares = (scores.reshape(batch, heads, width, -1) + mask).softmax(-1, dtype=torch.float32).to(values.dtype)
        mixed = (shares.reshape(scores.shape) @ values).reshape(queries.shape)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def _heads(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (-1, self.size)).transpose(1, 2)


class Mlp(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, inner, bias = config.hidden_size, config.intermediate_size, getattr(config, "mlp_bias", False)
        self.gate_proj, self.up_proj = nn.Linear(hidden, inner, bias), nn.Linear(hidden, inner, bias)
        self.down_proj, self.activation = nn.Linear(inner, hidden, bias), ACT2FN[config.hidden_act]

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(states)) * self.up_proj(states))


class DrafterLayer(nn.Module):
    """Its parts. Each kind of drafter has its own `forward`."""

    def __init__(self, config: Any, inputs: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = DrafterAttention(config, inputs), Mlp(config)
        self.input_layernorm = Norm(config.hidden_size, config)
        self.post_attention_layernorm = Norm(config.hidden_size, config)


def beyond_window(sight: Sight, queries: Tensor, anchors: Tensor, keys: Tensor) -> Tensor:
    """Which keys are too far back. queries: [batch, width]; anchors: [batch]; keys: [count], or for each query.

    All are positions. An anchor is the round's first, or negative outside a round. Returns [batch, width, count].
    """
    if sight.anchored:
        queries = torch.where((anchors[:, None] >= 0) & (anchors[:, None] < queries), anchors[:, None], queries)
    distances = queries[:, :, None] - keys
    return distances >= (sight.window or torch.iinfo(torch.int32).max)


def additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask for all heads, [batch, 1, width, keys]. It is finite, since a padding query may see nothing."""
    return hidden[:, None].to(dtype) * (torch.finfo(dtype).min / 2)


def _turn(heads: Tensor, angles: Angles) -> Tensor:
    cos, sin = angles
    pairs = cos.shape[-1]
    first, second = heads[..., :pairs], heads[..., pairs : 2 * pairs]
    still = [heads[..., 2 * pairs :]] if heads.shape[-1] > 2 * pairs else []
    return torch.cat([first * cos - second * sin, second * cos + first * sin, *still], dim=-1)
