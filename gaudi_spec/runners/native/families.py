"""Each model family's config, read into an `Architecture`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gaudi_spec.errors import UnsupportedError, first_line
from gaudi_spec.runners.native.abi import Activation
from gaudi_spec.runners.native.architecture import Architecture, Layer, Names
from gaudi_spec.runners.native.rope import read_rope

_ACTIVATIONS = {
    "relu": Activation.RELU,
    **dict.fromkeys(("silu", "swish"), Activation.SILU),
    **dict.fromkeys(("gelu", "gelu_python"), Activation.GELU),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), Activation.GELU_TANH),
}
_MAX_LAYERS = 1024
_FULL, _SLIDING = "full_attention", "sliding_attention"
_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def describe(config: Any) -> Architecture:
    """Raises `UnsupportedError` for whatever in the config the native runner would not honour."""
    if config.model_type not in FAMILIES:
        raise UnsupportedError(f"The native runner has no {config.model_type} models, only {', '.join(FAMILIES)}.")
    text = config.get_text_config()
    _refuse(not type(config).__module__.startswith(("transformers.", "optimum.")), "models with code of their own")
    _refuse(any(getattr(c, "quantization_config", None) for c in (config, text)), "checkpoints already quantized")
    _refuse(getattr(text, "use_bidirectional_attention", False), "bidirectional attention")
    _refuse(not getattr(text, "is_causal", True), "bidirectional attention")
    _refuse(text.num_hidden_layers > _MAX_LAYERS, f"more than {_MAX_LAYERS} layers")
    try:
        return FAMILIES[config.model_type](text)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"The native runner cannot make sense of this config: {first_line(error)}") from error


def _llama(config: Any) -> Architecture:
    bias = config.attention_bias
    return _rotary(config, [_FULL], qkv_bias=bias, attention_out_bias=bias, mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> Architecture:
    _refuse(getattr(config, "layer_types", None), "mistral models with layer_types")
    return _rotary(config, [_SLIDING if config.sliding_window else _FULL])


def _qwen2(config: Any) -> Architecture:
    return _rotary(config, config.layer_types, qkv_bias=True)


def _qwen3(config: Any) -> Architecture:
    bias = config.attention_bias
    return _rotary(config, config.layer_types, names=Names(qk_norms=_QK_NORMS), qkv_bias=bias, attention_out_bias=bias)


def _phi3(config: Any) -> Architecture:
    names = Names(qkv=("self_attn.qkv_proj",), gate="mlp.gate_up_proj", up="mlp.gate_up_proj")
    return _rotary(config, [_SLIDING if config.sliding_window else _FULL], partial=True, names=names)


def _gemma2(config: Any) -> Architecture:
    return _rotary(
        config,
        config.layer_types,
        scale=config.query_pre_attn_scalar**-0.5,
        names=Names(
            attention_out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        ),
        activation="hidden_activation",
        gain_offset=1.0,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        embedding_scale=config.hidden_size**0.5,
        attention_cap=float(config.attn_logit_softcapping or 0),
        logit_cap=float(config.final_logit_softcapping or 0),
    )


def _gemma3(config: Any) -> Architecture:
    _refuse(config.attn_logit_softcapping, "gemma3 models with attn_logit_softcapping")
    gemma2 = _gemma2(config)
    return replace(gemma2, names=replace(gemma2.names, qk_norms=_QK_NORMS))


def _gpt_neox(config: Any) -> Architecture:
    return _rotary(
        config,
        [_FULL],
        partial=True,
        names=Names(
            embedding="embed_in",
            final_norm="final_layer_norm",
            qkv=("attention.query_key_value",),
            attention_out="attention.dense",
            gate=None,
            up="mlp.dense_h_to_4h",
            down="mlp.dense_4h_to_h",
        ),
        kv_heads=config.num_attention_heads,
        epsilon=float(config.layer_norm_eps),
        layer_norm=True,
        parallel_residual=config.use_parallel_residual,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mlp_bias=True,
        qkv_by_head=True,
    )


def _gpt2(config: Any) -> Architecture:
    _refuse(config.add_cross_attention, "cross-attention")
    scale = (config.hidden_size // config.num_attention_heads) ** -0.5 if config.scale_attn_weights else 1.0
    by_depth = config.scale_attn_by_inverse_layer_idx
    return _learned(
        config,
        bias=True,
        names=Names(
            embedding="wte",
            positions="wpe",
            layers="h",
            final_norm="ln_f",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            gate=None,
            up="mlp.c_fc",
            down="mlp.c_proj",
        ),
        layers=tuple(Layer(scale / (index + 1 if by_depth else 1)) for index in range(config.num_hidden_layers)),
        intermediate=config.n_inner or 4 * config.hidden_size,
        epsilon=float(config.layer_norm_epsilon),
        transposed=True,
    )


def _opt(config: Any) -> Architecture:
    _refuse(not config.layer_norm_elementwise_affine, "layer norms without gains")
    projected = config.word_embed_proj_dim != config.hidden_size
    final_norm = config.do_layer_norm_before and not config._remove_final_layer_norm
    return _learned(
        config,
        bias=config.enable_bias,
        names=Names(
            positions="embed_positions",
            project_in="project_in" if projected else None,
            project_out="project_out" if projected else None,
            final_norm="final_layer_norm" if final_norm else None,
            attention_norm="self_attn_layer_norm",
            attention_out="self_attn.out_proj",
            mlp_norm="final_layer_norm",
            gate=None,
            up="fc1",
            down="fc2",
        ),
        layers=(Layer((config.hidden_size // config.num_attention_heads) ** -0.5),) * config.num_hidden_layers,
        embedding_size=config.word_embed_proj_dim,
        intermediate=config.ffn_dim,
        epsilon=1e-5,
        norm_after=not config.do_layer_norm_before,
        position_offset=2,
    )


def _rotary(
    config: Any,
    pattern: list[str],
    *,
    partial: bool = False,
    scale: float = 0,
    activation: str = "hidden_act",
    **own: Any,
) -> Architecture:
    """A family with RoPE. `pattern` is the type of each layer, or of all; `activation` names a config field."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layers = {}
    for kind in set(pattern):
        _refuse(kind not in (_FULL, _SLIDING), f"layers of type {kind}")
        window = config.sliding_window if kind == _SLIDING else 0
        layers[kind] = Layer(scale or head_size**-0.5, read_rope(config, head_size, kind, partial=partial), window)
    usual: dict[str, Any] = _common(config) | {
        "intermediate": config.intermediate_size,
        "kv_heads": getattr(config, "num_key_value_heads", None),
        "head_size": head_size,
        "layers": tuple(layers[pattern[i if len(pattern) > 1 else 0]] for i in range(config.num_hidden_layers)),
        "activation": _activation(getattr(config, activation)),
        "epsilon": float(getattr(config, "rms_norm_eps", 0)),
    }
    return Architecture(**usual | own)


def _learned(config: Any, *, bias: bool, **own: Any) -> Architecture:
    """A family with learned positions and layer norms."""
    return Architecture(
        **_common(config) | own,
        kv_heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        activation=_activation(config.activation_function),
        layer_norm=True,
        qkv_bias=bias,
        attention_out_bias=bias,
        mlp_bias=bias,
    )


def _common(config: Any) -> dict[str, Any]:
    return {
        "vocab_size": config.vocab_size,
        "max_context": config.max_position_embeddings,
        "hidden": config.hidden_size,
        "embedding_size": config.hidden_size,
        "heads": config.num_attention_heads,
        "tied": bool(config.tie_word_embeddings),
    }


def _activation(name: str) -> Activation:
    _refuse(name not in _ACTIVATIONS, f"the {name} activation")
    return _ACTIVATIONS[name]


def _refuse(condition: object, feature: str) -> None:
    if condition:
        raise UnsupportedError(f"The native runner does not support {feature}.")


FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma3": _gemma3,  # the text model inside the multimodal one
    "gpt_neox": _gpt_neox,
    "gpt2": _gpt2,
    "opt": _opt,
}
