"""Llama, and the families that differ from it in a detail or two."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gaudi_spec.runners.native.architecture import Architecture, Attention, Dense, Experts, Names
from gaudi_spec.runners.native.families.common import QK_NORMS, attention, by_layer_type, decoder, refuse, uniform_kind


def llama(config: Any) -> Architecture:
    mlp = Dense(config.intermediate_size, bias=config.mlp_bias)
    return decoder(config, attention(config, bias=config.attention_bias), mlp)


def mistral(config: Any) -> Architecture:
    refuse(getattr(config, "layer_types", None), "mistral models with layer_types")
    return decoder(config, attention(config, uniform_kind(config)))


def mixtral(config: Any) -> Architecture:
    sizes = (config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return decoder(config, attention(config, uniform_kind(config)), Experts(*sizes, projections=("w1", "w3", "w2")))


def ministral3(config: Any) -> Architecture:
    mixer, parameters = attention(config, uniform_kind(config)), config.rope_parameters
    growth = (float(parameters["llama_4_scaling_beta"]), parameters["original_max_position_embeddings"])
    refuse(growth[1] < 1 or (mixer.rope and mixer.rope.still), "this RoPE with llama_4_scaling_beta")
    return decoder(config, replace(mixer, query_rope=mixer.rope and replace(mixer.rope, growth=growth)))


def smollm3(config: Any) -> Architecture:
    def mixer(index: int) -> Attention:
        turned = attention(config, config.layer_types[index], bias=config.attention_bias)
        return turned if config.no_rope_layers[index] else replace(turned, rope=None)

    return decoder(config, mixer, Dense(config.intermediate_size, bias=config.mlp_bias))


def granite(config: Any) -> Architecture:
    mixer = attention(config, bias=config.attention_bias, scale=float(config.attention_multiplier))
    return decoder(config, mixer, Dense(config.intermediate_size, bias=config.mlp_bias), **granite_scales(config))


def granite_scales(config: Any) -> dict[str, Any]:
    return {
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": 1 / config.logits_scaling,
    }


def olmo3(config: Any) -> Architecture:
    names = Names(
        mixer_norm=None,
        mixer_out_norm="post_attention_layernorm",
        mlp_norm=None,
        mlp_out_norm="post_feedforward_layernorm",
    )
    mixers = by_layer_type(config, bias=config.attention_bias, qk_norms=QK_NORMS, norms_span_heads=True)
    return decoder(config, mixers, names=names)


def phi3(config: Any) -> Architecture:
    mixer = attention(config, uniform_kind(config), partial=True, qkv=("self_attn.qkv_proj",))
    return decoder(config, mixer, Dense(config.intermediate_size, "mlp.gate_up_proj", "mlp.gate_up_proj"))
