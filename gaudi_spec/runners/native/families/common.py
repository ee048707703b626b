"""What most families' configs have in common. Keywords that a function does not name replace its result's fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.config import FULL, SLIDING, max_context
from gaudi_spec.runners.native.abi import Activation
from gaudi_spec.runners.native.architecture import Architecture, Attention, Dense, FeedForward, Layer, Mixer
from gaudi_spec.runners.native.rope import read_rope

QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_ACTIVATIONS = {
    "relu": Activation.RELU,
    "relu2": Activation.RELU_SQUARED,
    **dict.fromkeys(("silu", "swish"), Activation.SILU),
    **dict.fromkeys(("gelu", "gelu_python"), Activation.GELU),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), Activation.GELU_TANH),
}


def decoder(
    config: Any,
    mixer: Mixer | Callable[[int], Mixer],
    feed_forward: FeedForward | Callable[[int], FeedForward] | None = None,
    *,
    activation: str = "",
    **own: Any,
) -> Architecture:
    """A part is the same in every layer, or a function of the layer's index."""
    feed_forward, activation = feed_forward or Dense(config.intermediate_size), activation or config.hidden_act
    refuse(activation not in _ACTIVATIONS, f"the {activation} activation")
    layers = (
        Layer(mixer(i) if callable(mixer) else mixer, feed_forward(i) if callable(feed_forward) else feed_forward)
        for i in range(config.num_hidden_layers)
    )
    usual = {
        "vocab_size": config.vocab_size,
        "max_context": max_context(config),
        "hidden": config.hidden_size,
        "embedding_size": config.hidden_size,
        "layers": tuple(layers),
        "activation": _ACTIVATIONS[activation],
        "epsilon": float(getattr(config, "rms_norm_eps", 0)),
        "tied": bool(getattr(config, "tie_word_embeddings", False)),
    }
    return Architecture(**usual | own)


def attention(config: Any, kind: str = FULL, *, partial: bool = False, bias: bool = False, **own: Any) -> Attention:
    """With RoPE, unless `rope` is given. `kind` is one of the config's `layer_types`."""
    refuse(kind not in (FULL, SLIDING), f"layers of type {kind}")
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    usual = {
        "heads": config.num_attention_heads,
        "kv_heads": getattr(config, "num_key_value_heads", None),
        "head_size": size,
        "scale": size**-0.5,
        "rope": None if "rope" in own else read_rope(config, size, kind, partial=partial),
        "window": config.sliding_window if kind == SLIDING else 0,
        "qkv_bias": bias,
        "out_bias": bias,
    }
    return Attention(**usual | own)


def by_layer_type(config: Any, others: dict[str, Mixer] | None = None, **own: Any) -> Callable[[int], Mixer]:
    """The mixers that `layer_types` names: those in `others`, and attention."""
    others = others or {}
    mixers = {kind: others.get(kind) or attention(config, kind, **own) for kind in set(config.layer_types)}
    return lambda index: mixers[config.layer_types[index]]


def uniform_kind(config: Any) -> str:
    """For a family whose window, if it has one, is in every layer."""
    return SLIDING if config.sliding_window else FULL


def refuse(condition: object, feature: str) -> None:
    if condition:
        raise UnsupportedError(f"The native runner does not support {feature}.")
