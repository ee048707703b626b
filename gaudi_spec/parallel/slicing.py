"""A rank's share of the layers that DeepSpeed cannot split: Qwen3.5's and Gemma 4's.

Each part keeps some heads or channels, and its result is summed over the ranks. A key-value head that several ranks'
queries share is held by each of them.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gaudi_spec.host import launch


class Summed(nn.Module):
    """A module, and not a hook, so that it outlasts the replacement of what is inside by an FP8 layer."""

    def __init__(self, part: nn.Module, inputs: slice = slice(None)) -> None:
        super().__init__()
        self.part, self._inputs = part, inputs
        self.mp_group = dist.group.WORLD  # by DeepSpeed's name, which tells a step that it is one of several

    def forward(self, states: Tensor, *more: Tensor) -> Tensor:
        result = self.part(states[..., self._inputs], *more).contiguous()
        dist.all_reduce(result, group=self.mp_group)
        return result


def slice_layer(layer: Any) -> None:
    """In place."""
    if hasattr(layer, "linear_attn"):
        _slice_delta_net(layer.linear_attn)
    else:
        _slice_attention(layer.self_attn)
    for name in ("mlp", "experts"):  # Gemma 4 norms each of the two by itself
        if part := getattr(layer, name, None):
            for inner in part.modules():
                _slice_feed_forward(inner)
            setattr(layer, name, Summed(part))


def slice_head(model: Any) -> None:
    """By its inputs, so that it too needs only a sum. An embedding that is tied to it stays whole."""
    own = _share(model.lm_head.in_features)
    _keep_inputs(model.lm_head, own)
    model.lm_head = Summed(model.lm_head, slice(int(own[0]), int(own[-1]) + 1))


def _slice_attention(attention: Any) -> None:
    size, sharing = attention.head_dim, attention.num_key_value_groups
    count = attention.o_proj.in_features // size
    heads = _share(count)
    kv_heads = (heads // sharing).unique()
    _keep_outputs(attention.q_proj, _channels(heads, attention.q_proj.out_features // count))  # Qwen's has gates too
    for name in ("k_proj", "v_proj"):
        if projection := getattr(attention, name, None):
            _keep_outputs(projection, _channels(kv_heads, size))
    _keep_inputs(attention.o_proj, _channels(heads, size))
    attention.o_proj, attention.num_key_value_groups = Summed(attention.o_proj), len(heads) // len(kv_heads)


def _slice_delta_net(net: Any) -> None:
    key_heads, heads = _share(net.num_k_heads), _share(net.num_v_heads)
    keys, values = _channels(key_heads, net.head_k_dim), _channels(heads, net.head_v_dim)
    mixed = torch.cat([keys, net.key_dim + keys, 2 * net.key_dim + values])
    for module, own in (
        (net.in_proj_qkv, mixed),
        (net.in_proj_z, values),
        (net.in_proj_b, heads),
        (net.in_proj_a, heads),
    ):
        _keep_outputs(module, own)
    _keep(net.conv1d, "weight", 0, mixed)
    for name in ("A_log", "dt_bias"):
        _keep(net, name, 0, heads)
    _keep_inputs(net.out_proj, values)
    net.out_proj = Summed(net.out_proj)
    net.num_k_heads, net.num_v_heads, net.key_dim, net.value_dim = map(len, (key_heads, heads, keys, values))
    net.conv_dim = net.conv1d.in_channels = net.conv1d.out_channels = net.conv1d.groups = len(mixed)


def _slice_feed_forward(part: Any) -> None:
    """Every rank has some channels of every expert, and the whole router."""
    if hasattr(part, "gate_up_proj"):  # [experts, gates and then the other channels, hidden]
        own = _share(width := part.down_proj.shape[2])
        _keep(part, "gate_up_proj", 1, torch.cat([own, width + own]))
        _keep(part, "down_proj", 2, own)
    elif hasattr(part, "gate_proj"):
        own = _share(part.down_proj.in_features)
        _keep_outputs(part.gate_proj, own)
        _keep_outputs(part.up_proj, own)
        _keep_inputs(part.down_proj, own)


def _share(count: int) -> Tensor:
    return torch.arange(count).tensor_split(launch.world_size())[launch.rank()]


def _channels(heads: Tensor, size: int) -> Tensor:
    return (heads[:, None] * size + torch.arange(size)).flatten()


def _keep_outputs(linear: nn.Linear, own: Tensor) -> None:
    for name in ("weight", "bias"):
        _keep(linear, name, 0, own)
    linear.out_features = len(own)


def _keep_inputs(linear: nn.Linear, own: Tensor) -> None:
    _keep(linear, "weight", 1, own)
    linear.in_features = len(own)
    if linear.bias is not None and not launch.is_leader():  # the sum is to have it once
        linear.bias = nn.Parameter(torch.zeros_like(linear.bias), requires_grad=False)


def _keep(module: nn.Module, name: str, dimension: int, own: Tensor) -> None:
    if (whole := getattr(module, name)) is not None:
        setattr(module, name, nn.Parameter(whole.data.index_select(dimension, own), requires_grad=False))
