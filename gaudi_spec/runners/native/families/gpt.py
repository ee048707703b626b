"""gpt-oss, and the older families that have layer norms and no gate."""

from __future__ import annotations

from typing import Any

from gaudi_spec.runners.native.architecture import Architecture, Attention, Dense, Experts, Names
from gaudi_spec.runners.native.families.common import attention, by_layer_type, decoder, refuse

_SWIGLU_ALPHA, _SWIGLU_LIMIT = 1.702, 7.0  # transformers 4.55 has no setting for them


def gpt_oss(config: Any) -> Architecture:
    limit = float(getattr(config, "swiglu_limit", _SWIGLU_LIMIT))
    refuse(getattr(config, "swiglu_alpha", _SWIGLU_ALPHA) != _SWIGLU_ALPHA or limit <= 0, "this variant of SwiGLU")
    sizes = (config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    experts = Experts(*sizes, router="mlp.router", bias=True, interleaved=True, clamp=limit)
    return decoder(config, by_layer_type(config, bias=config.attention_bias, sinks="self_attn.sinks"), experts)


def gpt_neox(config: Any) -> Architecture:
    fused = {"qkv": ("attention.query_key_value",), "qkv_by_head": True, "kv_heads": config.num_attention_heads}
    return decoder(
        config,
        attention(config, partial=True, bias=config.attention_bias, out="attention.dense", **fused),
        Dense(config.intermediate_size, None, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=True),
        names=Names(embedding="embed_in", final_norm="final_layer_norm"),
        epsilon=float(config.layer_norm_eps),
        layer_norm=True,
        parallel_residual=config.use_parallel_residual,
    )


def gpt2(config: Any) -> Architecture:
    def mixer(index: int) -> Attention:
        depth = index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        return _unturned(config, bias=True, scale=scale / depth, qkv=("attn.c_attn",), out="attn.c_proj")

    refuse(config.add_cross_attention, "cross-attention")
    scale = (config.hidden_size // config.num_attention_heads) ** -0.5 if config.scale_attn_weights else 1.0
    return decoder(
        config,
        mixer,
        Dense(config.n_inner or 4 * config.hidden_size, None, "mlp.c_fc", "mlp.c_proj", bias=True),
        activation=config.activation_function,
        names=Names("wte", positions="wpe", layers="h", final_norm="ln_f", mixer_norm="ln_1", mlp_norm="ln_2"),
        epsilon=float(config.layer_norm_epsilon),
        layer_norm=True,
        transposed=True,
    )


def opt(config: Any) -> Architecture:
    refuse(not config.layer_norm_elementwise_affine, "layer norms without gains")
    projected = config.word_embed_proj_dim != config.hidden_size
    final_norm = config.do_layer_norm_before and not config._remove_final_layer_norm
    return decoder(
        config,
        _unturned(config, bias=config.enable_bias, out="self_attn.out_proj"),
        Dense(config.ffn_dim, None, "fc1", "fc2", bias=config.enable_bias),
        activation=config.activation_function,
        names=Names(
            positions="embed_positions",
            project_in="project_in" if projected else None,
            project_out="project_out" if projected else None,
            final_norm="final_layer_norm" if final_norm else None,
            mixer_norm="self_attn_layer_norm",
            mlp_norm="final_layer_norm",
        ),
        embedding_size=config.word_embed_proj_dim,
        epsilon=1e-5,
        layer_norm=True,
        norm_after=not config.do_layer_norm_before,
        position_offset=2,
    )


def _unturned(config: Any, **own: Any) -> Attention:
    """For a family with learned positions."""
    return attention(config, rope=None, kv_heads=config.num_attention_heads, **own)
