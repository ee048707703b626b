"""Gemma 2, 3 and 4."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gaudi_spec.models.config import FULL
from gaudi_spec.runners.native.architecture import (
    Architecture,
    Attention,
    Dense,
    DenseBesideExperts,
    Experts,
    FeedForward,
    Names,
)
from gaudi_spec.runners.native.families.common import QK_NORMS, attention, by_layer_type, decoder, refuse

_NAMES = Names(
    mixer_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)


def gemma2(config: Any, qk_norms: tuple[str, ...] = ()) -> Architecture:
    scale, cap = config.query_pre_attn_scalar**-0.5, float(config.attn_logit_softcapping or 0)
    mixers = by_layer_type(config, bias=config.attention_bias, scale=scale, cap=cap, qk_norms=qk_norms)
    return decoder(config, mixers, names=_NAMES, gain_offset=1.0, **_shared_settings(config))


def gemma3(config: Any) -> Architecture:
    refuse(config.attn_logit_softcapping, "gemma3 models with attn_logit_softcapping")
    return gemma2(config, QK_NORMS)


def gemma4(config: Any) -> Architecture:
    kinds, unshared = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    last_of_kind = {kinds[index]: index for index in range(unshared)}
    per_layer = getattr(config, "hidden_size_per_layer_input", 0) or 0
    refuse(per_layer and config.vocab_size_per_layer_input != config.vocab_size, "a second size of vocabulary")

    def mixer(index: int) -> Attention:
        kind = kinds[index]
        if index >= unshared:
            return replace(mixer(last_of_kind[kind]), kv_layer=last_of_kind[kind])
        own = {"bias": config.attention_bias, "scale": 1.0, "qk_norms": QK_NORMS, "value_norm": True}
        usual = attention(config.per_layer_config[index], kind, **own)
        return replace(usual, qkv=usual.qkv[:2]) if config.attention_k_eq_v and kind == FULL else usual

    def feed_forward(index: int) -> FeedForward:
        dense = Dense(config.intermediate_size * (2 if config.use_double_wide_mlp and index >= unshared else 1))
        if not getattr(config, "enable_moe_block", False):
            return dense
        sizes = (config.num_experts, config.top_k_experts, config.moe_intermediate_size)
        experts = Experts(*sizes, router="router.proj", module="experts", factors="router.per_expert_scale")
        return DenseBesideExperts(dense, experts)

    names = replace(_NAMES, layer_scalar="layer_scalar")
    return decoder(config, mixer, feed_forward, names=names, per_layer_size=per_layer, **_shared_settings(config))


def _shared_settings(config: Any) -> dict[str, Any]:
    return {
        "activation": config.hidden_activation,
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": float(config.final_logit_softcapping or 0),
    }
