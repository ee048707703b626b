"""Qwen, from 2 to 4."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gaudi_spec.runners.native.abi import Activation
from gaudi_spec.runners.native.architecture import (
    Architecture,
    DeltaNet,
    Dense,
    Experts,
    FeedForward,
    Indexer,
    Mixer,
    Ngrams,
)
from gaudi_spec.runners.native.families.common import QK_NORMS, attention, by_layer_type, decoder, refuse, uniform_kind

_LINEAR = "linear_attention"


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


def qwen3_5(config: Any, feed_forward: FeedForward = None) -> Architecture:
    mixers = by_layer_type(config, {_LINEAR: _delta_net(config)}, **_gated_attention(config))
    return decoder(config, mixers, feed_forward, gain_offset=1.0)


def qwen3_5_moe(config: Any) -> Architecture:
    return qwen3_5(config, _experts(config, shared=_shared_expert(config)))


def qwen4(config: Any, feed_forward: FeedForward = None) -> Architecture:
    """Qwen3.5 with several residual streams, and with an indexer for its attention."""
    refuse(config.indexer_kv_heads != 1, "an indexer with several key heads")
    group = config.indexer_compress_ratio
    indexer = Indexer(config.indexer_n_heads, config.indexer_head_dim, group, config.indexer_budget // group)
    gate = {"sigmoid": Activation.SIGMOID, "silu": Activation.SILU}[config.output_gate_type or config.hidden_act]
    mixers: dict[str, Mixer] = {
        _LINEAR: replace(_delta_net(config), gate=gate),
        "indexed_attention": attention(config, indexer=indexer, **_gated_attention(config)),
    }
    streams = {"streams": config.hc_count, "stream_rank": config.hc_lowrank}
    return decoder(config, by_layer_type(config, mixers), feed_forward, gain_offset=1.0, **streams)


def qwen4_moe(config: Any) -> Architecture:
    model = qwen4(config, _experts(config, renormalize=bool(config.norm_topk_prob), shared=_shared_expert(config)))
    layers = (
        replace(layer, ngrams=_ngrams(config)) if number in config.ple_layer_ids else layer
        for number, layer in enumerate(model.layers, 1)
    )
    return replace(model, layers=tuple(layers))


def _ngrams(config: Any) -> Ngrams:
    end = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
    return Ngrams(
        config.ngram_size, config.heads_per_ngram, config.ple_embed_dim, config.ple_conv_kernel_size, int(end)
    )


def _delta_net(config: Any) -> DeltaNet:
    return DeltaNet(
        config.linear_num_value_heads,
        config.linear_num_key_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )


def _gated_attention(config: Any) -> dict[str, Any]:
    return {"partial": True, "bias": config.attention_bias, "qk_norms": QK_NORMS, "channel_gates": True}


def _shared_expert(config: Any) -> Dense:
    gate, up, down = (f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down"))
    return Dense(config.shared_expert_intermediate_size, gate, up, down, out_gate="mlp.shared_expert_gate")


def _experts(config: Any, **own: Any) -> Experts:
    return Experts(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, **own)
