"""Qwen, from 2 to 3.8."""

from __future__ import annotations

from typing import Any

from gaudi_spec.runners.native.architecture import Architecture, DeltaNet, Dense, Experts, FeedForward
from gaudi_spec.runners.native.families.common import QK_NORMS, attention, by_layer_type, decoder, uniform_kind


def qwen2(config: Any) -> Architecture:
    return decoder(config, by_layer_type(config, qkv_bias=True))


def qwen3(config: Any) -> Architecture:
    return decoder(config, by_layer_type(config, bias=config.attention_bias, qk_norms=QK_NORMS))


def qwen3_moe(config: Any) -> Architecture:
    def feed_forward(index: int) -> FeedForward:
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return Dense(config.intermediate_size)
        return _experts(config, renormalize=bool(config.norm_topk_prob))

    mixer = attention(config, uniform_kind(config), bias=config.attention_bias, qk_norms=QK_NORMS)
    return decoder(config, mixer, feed_forward)


def qwen3_5(config: Any, feed_forward: FeedForward | None = None) -> Architecture:
    delta_net = DeltaNet(
        config.linear_num_value_heads,
        config.linear_num_key_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
    own = {"partial": True, "bias": config.attention_bias, "qk_norms": QK_NORMS, "channel_gates": True}
    return decoder(config, by_layer_type(config, {"linear_attention": delta_net}, **own), feed_forward, gain_offset=1.0)


def qwen3_5_moe(config: Any) -> Architecture:
    gate, up, down = (f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down"))
    shared = Dense(config.shared_expert_intermediate_size, gate, up, down, out_gate="mlp.shared_expert_gate")
    return qwen3_5(config, _experts(config, shared=shared))


def _experts(config: Any, **own: Any) -> Experts:
    return Experts(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, **own)
