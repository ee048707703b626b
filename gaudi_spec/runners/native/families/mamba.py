"""Hybrids of Mamba-2 and attention: Granite 4 and Nemotron-H."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from gaudi_spec.models.config import FULL
from gaudi_spec.runners.native.architecture import Architecture, Dense, Experts, Layer, Mamba2, Mixer, Names
from gaudi_spec.runners.native.families.common import attention, decoder, refuse
from gaudi_spec.runners.native.families.llama import granite_scales

_MAMBA = "linear_attention"


def granite4(config: Any) -> Architecture:
    # transformers 4 has other words for the layers.
    stated = config.layer_types or ["mamba"] * config.num_hidden_layers
    kinds = [{"mamba": _MAMBA, "attention": FULL}.get(kind, kind) for kind in stated]
    rope: dict[str, Any] = {} if config.position_embedding_type == "rope" else {"rope": None}
    mixers: dict[str, Mixer] = {
        FULL: attention(config, bias=config.attention_bias, scale=float(config.attention_multiplier), **rope)
    }
    if _MAMBA in kinds:
        _check_mamba(config, config.hidden_act)
        sizes = (config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_head, config.mamba_d_state)
        mixers[_MAMBA] = Mamba2(*sizes, config.mamba_d_conv, "mamba", config.mamba_proj_bias, config.mamba_conv_bias)
    fused = "shared_mlp.input_linear"
    shared, experts = Dense(config.shared_intermediate_size, fused, fused, "shared_mlp.output_linear"), None
    if config.num_local_experts:
        counts = (config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
        experts = Experts(*counts, router="block_sparse_moe.router", module="block_sparse_moe.experts", shared=shared)
    return decoder(config, lambda index: mixers[kinds[index]], experts or shared, **granite_scales(config))


def nemotron_h(config: Any) -> Architecture:
    """Each layer is one part, which it calls its mixer."""
    layers = {kind: _nemotron_layer(config, kind) for kind in set(config.layer_types)}
    model = decoder(
        config,
        None,
        activation=config.mlp_hidden_act,
        epsilon=float(config.layer_norm_epsilon),
        names=Names(embedding="embeddings", final_norm="norm_f", mixer_norm="norm"),
    )
    return replace(model, layers=tuple(layers[kind] for kind in config.layer_types))


def _nemotron_layer(config: Any, kind: str) -> Layer:
    def dense(width: int, at: str) -> Dense:
        return Dense(width, None, f"{at}.up_proj", f"{at}.down_proj", config.mlp_bias)

    if kind == _MAMBA:
        _check_mamba(config, config.mamba_hidden_act)
        sizes = (config.mamba_num_heads, config.n_groups, config.mamba_head_dim, config.ssm_state_size)
        return Layer(Mamba2(*sizes, config.conv_kernel, "mixer", config.use_bias, config.use_conv_bias), None)
    if kind == "mlp":
        return Layer(None, dense(config.intermediate_size, "mixer"))
    if kind != "moe":
        qkv = tuple(f"mixer.{one}_proj" for one in "qkv")
        return Layer(attention(config, kind, rope=None, qkv=qkv, out="mixer.o_proj"), None)
    refuse(config.topk_group < config.n_group, "experts that are chosen by groups")
    refuse(config.mlp_bias and config.moe_latent_size, "latent experts with biases")
    experts = Experts(
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        renormalize=bool(config.norm_topk_prob),
        router="mixer.gate",
        module="mixer.experts",
        projections=("up_proj", "down_proj"),
        shared=dense(config.moe_shared_expert_intermediate_size, "mixer.shared_experts"),
        ranking_bias="mixer.gate.e_score_correction_bias",
        scale=float(config.routed_scaling_factor),
        latent=config.moe_latent_size or 0,
    )
    return Layer(None, experts)


def _check_mamba(config: Any, activation: str) -> None:
    refuse(activation not in ("silu", "swish"), f"Mamba layers with the {activation} activation")
    refuse(
        tuple(getattr(config, "time_step_limit", None) or (0, math.inf)) != (0, math.inf), "a limit on Mamba's steps"
    )
