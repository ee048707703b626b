"""Liquid's LFM: short convolutions among attention layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gaudi_spec.runners.native.abi import round_up
from gaudi_spec.runners.native.architecture import Architecture, Convolution, Dense, Names
from gaudi_spec.runners.native.families.common import QK_NORMS, by_layer_type, decoder

_NAMES = Names(final_norm="embedding_norm", mixer_norm="operator_norm", mlp_norm="ffn_norm")


def lfm2(config: Any) -> Architecture:
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = int(2 * width / 3)
        if config.block_ffn_dim_multiplier is not None:
            width = round_up(int(config.block_ffn_dim_multiplier * width), config.block_multiple_of)
    qk_norms = ("self_attn.q_layernorm", "self_attn.k_layernorm")
    return _lfm(config, width, _NAMES, qk_norms=qk_norms, out="self_attn.out_proj")


def lfm3(config: Any) -> Architecture:
    sandwich = replace(_NAMES, mixer_out_norm="post_operator_norm", mlp_out_norm="post_ffn_norm")
    names = sandwich if config.use_sandwich_norm else _NAMES
    gates = "self_attn.g_proj" if config.use_attention_gate else None
    return _lfm(
        config, config.intermediate_size, names, qk_norms=QK_NORMS, bias=config.attention_bias, head_gates=gates
    )


def _lfm(config: Any, width: int, names: Names, **attention: Any) -> Architecture:
    mixers = by_layer_type(config, {"conv": Convolution(config.conv_L_cache, config.conv_bias)}, **attention)
    mlp = Dense(width, "feed_forward.w1", "feed_forward.w3", "feed_forward.w2")
    return decoder(config, mixers, mlp, activation="silu", names=names, epsilon=float(config.norm_eps))
