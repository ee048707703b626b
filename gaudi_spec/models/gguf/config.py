"""A transformers config from a file's metadata. Where a file is silent, the values are those that llama.cpp takes.

transformers' own mapping leaves out RoPE scaling, head sizes, windows and caps, and most of these families.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gaudi_spec.models.config import FULL, SLIDING
from gaudi_spec.models.gguf.blocks import BlockMatrix

Settings = dict[str, Any]
_REQUIRED = object()
_MAX_EXPERTS = 4096
_MAX_LAYERS = 256  # beyond its tensors: an MTP layer's own file states all the target's
_MAX_SIZE = 1 << 25  # of a context too
# They repeat what other keys or the tensors say, or bear only on images.
_IDLE_KEYS = (
    *("vocab_size", "attention.value_length", "rope.dimension_sections", "rope.scaling.finetuned", "vision.", "mm."),
    *("feed_forward_length", "expert_feed_forward_length", "expert_count", "expert_used_count", "n_deepstack_layers"),
    *("rope.scaling.original_context_length", "rope.dimension_count_swa", "rope.freq_base_swa"),
    *("audio.", "vision_", "image_token_id", "mrope_sections", "rope.mrope_", "rope.scaling.extrapolation_factor"),
)


class Unsupported(Exception):
    """The file is whole, but has a feature that is not read."""


class Keys:
    """The keys of the file's architecture, without its prefix."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, BlockMatrix]) -> None:
        self.architecture, self.tensors = metadata["general.architecture"], tensors
        prefix = f"{self.architecture}."
        self._values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self._read: set[str] = set()

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        if default is _REQUIRED and key not in self._values:
            raise ValueError(f"it lacks the key {self.architecture}.{key}")
        value = self._values.get(key, default)
        limit = _MAX_SIZE if isinstance(value, int) else math.inf
        if isinstance(value, str) != key.endswith(".type") or (
            isinstance(value, int | float) and not 0 <= value < limit
        ):
            raise ValueError(f"its {self.architecture}.{key} is {value!r:.40}")
        return value

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._read and not key.startswith(_IDLE_KEYS)]

    @property
    def layers(self) -> int:
        """An MTP layer is counted among the blocks."""
        layers = self("block_count") - self("nextn_predict_layers", 0)
        if not 0 < layers < max(len(self.tensors), _MAX_LAYERS):
            raise ValueError(f"it has {len(self.tensors)} tensors for {layers} layers")
        return layers

    @property
    def head_size(self) -> int:
        return self("attention.key_length", self("embedding_length") // self("attention.head_count"))

    def by_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        value = self(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)


def read_settings(key: Keys) -> Settings:
    """Keywords for `AutoConfig.for_model`."""
    if key.architecture not in _FAMILIES:
        raise Unsupported(f"the architecture {key.architecture!r:.40}, and only {', '.join(_FAMILIES)} are read")
    if not key("attention.causal", True) or key("pooling_type", 0):
        raise Unsupported("a model for embeddings or ranking, which cannot write text")
    if "token_embd.weight" not in key.tensors:
        raise ValueError("it lacks the tensor token_embd.weight")
    if not 0 <= key("expert_used_count", 0) <= key("expert_count", 0) <= _MAX_EXPERTS:
        raise ValueError("its numbers of experts make no sense")
    usual = _sizes(key) | {"vocab_size": key.tensors["token_embd.weight"].shape[0]}
    own = _FAMILIES[key.architecture](key)
    turned = key("rope.dimension_count", key.head_size)
    if turned > key.head_size or (turned < key.head_size and "partial_rotary_factor" not in own):
        raise Unsupported(f"RoPE on {turned} of a head's {key.head_size} channels")
    return usual | own


def read_layer_settings(key: Keys) -> Settings:
    """For a drafter, whose layers are like Llama's or Qwen3's."""
    windows = _windows(key, key.layers + 1) if key("attention.sliding_window", 0) else {}
    return _sizes(key) | windows | _rope(key) | {"partial_rotary_factor": _turned_share(key)}


def _sizes(key: Keys) -> Settings:
    heads = key("attention.head_count")
    return {
        "max_position_embeddings": key("context_length"),
        "hidden_size": key("embedding_length"),
        "intermediate_size": max(key.by_layer("feed_forward_length", 0)),
        "num_hidden_layers": key.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(key.by_layer("attention.head_count_kv", heads)),
        "head_dim": key.head_size,
        "rms_norm_eps": key("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in key.tensors,
        "attention_bias": key.has("attn_output.bias"),
    }


def _llama(key: Keys) -> Settings:
    """Mistral's and Mixtral's files say llama too, and have no window."""
    if key("expert_count", 0):
        experts = {"num_local_experts": key("expert_count"), "num_experts_per_tok": key("expert_used_count")}
        return {"model_type": "mixtral", "sliding_window": None, **experts, **_rope(key)}
    return {"model_type": "llama", "mlp_bias": key.has("ffn_up.bias"), **_rope(key)}


def _mistral3(key: Keys) -> Settings:
    if not (growth := key("attention.temperature_scale", 0.0)):
        return _llama(key)
    rope = _rope_parameters(key) | {"llama_4_scaling_beta": growth}
    return {"model_type": "ministral3", "sliding_window": None, "rope_parameters": rope}


def _smollm3(key: Keys) -> Settings:
    turned = key("attention.rope_pattern", [(index + 1) % 4 > 0 for index in range(key.layers)])
    return _llama(key) | {"model_type": "smollm3", "no_rope_layers": [*map(int, turned)]}


def _granite(key: Keys) -> Settings:
    if key("expert_count", 0) or not key("rope.scaling.finetuned", True):
        raise Unsupported("a Granite model with experts, or without RoPE")
    return _llama(key) | {
        "model_type": "granite",
        "attention_multiplier": key("attention.scale", key.head_size**-0.5),
        "embedding_multiplier": key("embedding_scale", 1.0),
        "residual_multiplier": key("residual_scale", 1.0),
        "logits_scaling": key("logit_scale"),
    }


def _olmo(key: Keys) -> Settings:
    """OLMo 2 is OLMo 3 without windows."""
    return {"model_type": "olmo3", **_windows(key, 4), "rope_parameters": _two_ropes(key, key("rope.freq_base"))}


def _phi3(key: Keys) -> Settings:
    original = key("rope.scaling.original_context_length", key("context_length"))
    settings = {
        "model_type": "phi3",
        "sliding_window": key("attention.sliding_window", 0) or None,
        "partial_rotary_factor": _turned_share(key),
        "original_max_position_embeddings": original,
        "rope_theta": key("rope.freq_base", 1e4),
    }
    if "rope_factors_long.weight" not in key.tensors:
        return settings
    factors = {f"{k}_factor": key.tensors[f"rope_factors_{k}.weight"].whole().tolist() for k in ("short", "long")}
    usual_gain = math.sqrt(1 + math.log(key("context_length") / original) / math.log(original))
    if not math.isclose(key("rope.scaling.attn_factor", usual_gain), usual_gain, rel_tol=1e-5):
        raise Unsupported("a variant of LongRoPE")
    return settings | {"rope_scaling": {"type": "longrope", **factors}}


def _qwen2(key: Keys) -> Settings:
    return {"model_type": "qwen2", **_rope(key)}


def _qwen3(key: Keys) -> Settings:
    if not key("expert_count", 0):
        return {"model_type": "qwen3", **_rope(key)}
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, **_experts(key), **_rope(key)}


def _qwen3_5(key: Keys) -> Settings:
    interval, heads = key("full_attention_interval", 4), key("ssm.time_step_rank")
    recurrent = key.by_layer("attention.recurrent_layers", [(i + 1) % interval > 0 for i in range(key.layers)])
    settings = {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if one else FULL for one in recurrent],
        "linear_conv_kernel_dim": key("ssm.conv_kernel"),
        "linear_num_key_heads": key("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": key("ssm.state_size"),
        "linear_value_head_dim": key("ssm.inner_size") // heads,
        "partial_rotary_factor": _turned_share(key),
        "rope_parameters": _rope_parameters(key) | {"partial_rotary_factor": _turned_share(key)},
    }
    if not key("expert_count", 0):
        return settings
    shared = {"shared_expert_intermediate_size": key("expert_shared_feed_forward_length")}
    return settings | {"model_type": "qwen3_5_moe_text", **shared, **_experts(key)}


def _gemma2(key: Keys) -> Settings:
    return _gemma(key, largest=46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": key("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": key("final_logit_softcapping", 30.0),
        **_windows(key, 2, 4096),
        **_rope(key),
    }


def _gemma3(key: Keys) -> Settings:
    own = {"model_type": "gemma3_text", "rope_local_base_freq": key("rope.freq_base_swa", 1e4)}
    return _gemma(key, largest=62) | own | _windows(key, 6) | _rope(key)


def _gemma(key: Keys, largest: int) -> Settings:
    """No key says that the 27B models scale their scores otherwise. Like llama.cpp, we know them by their layers."""
    scalar = key("embedding_length") // key("attention.head_count") if key.layers == largest else key.head_size
    return {"query_pre_attn_scalar": scalar, "final_logit_softcapping": key("final_logit_softcapping", None)}


def _gemma4(key: Keys) -> Settings:
    windows, widths = _windows(key, 6), key.by_layer("feed_forward_length")
    kv_heads = dict(zip(windows["layer_types"], key.by_layer("attention.head_count_kv"), strict=True))
    first_full = f"blk.{windows['layer_types'].index(FULL)}"
    keys_are_values = f"{first_full}.attn_k.weight" in key.tensors and f"{first_full}.attn_v.weight" not in key.tensors
    settings = {
        "model_type": "gemma4_text",
        "head_dim": key("attention.key_length_swa"),
        "global_head_dim": key.head_size,
        "num_key_value_heads": kv_heads[SLIDING],
        "num_global_key_value_heads": kv_heads[FULL],
        "attention_k_eq_v": keys_are_values,
        "num_kv_shared_layers": key("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": key("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": key.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": key("final_logit_softcapping", None),
        "rope_parameters": _two_ropes(key, 1e4),
        **windows,
    }
    if not key("expert_count", 0):
        return settings
    return settings | {"enable_moe_block": True, "top_k_experts": key("expert_used_count"), **_experts(key)}


def _gpt_oss(key: Keys) -> Settings:
    return {
        "model_type": "gpt_oss",
        "num_local_experts": key("expert_count"),
        "num_experts_per_tok": key("expert_used_count"),
        "intermediate_size": key("expert_feed_forward_length"),
        **_windows(key, 2),
        **_rope(key, truncate=False),
    }


def _lfm2(key: Keys) -> Settings:
    if key("attention.sliding_window", 0):
        raise Unsupported("an LFM2 model with a sliding window")
    own = {"model_type": "lfm2", "block_auto_adjust_ff_dim": False, **_rope(key)}
    return own | _convolutions(key, [FULL] * key.layers)


def _lfm3(key: Keys) -> Settings:
    windows = _windows(key, 2)
    return {
        "model_type": "lfm3",
        "sliding_window": windows["sliding_window"],
        "use_sandwich_norm": key.has("post_ffw_norm.weight"),
        "use_attention_gate": key.has("attn_gate.weight"),
        "rope_parameters": _two_ropes(key, 1e4),
        **_convolutions(key, windows["layer_types"]),
    }


def _convolutions(key: Keys, kinds: list[str]) -> Settings:
    """They are the layers without key heads."""
    layers = zip(kinds, key.by_layer("attention.head_count_kv"), strict=True)
    return {
        "layer_types": [kind if heads else "conv" for kind, heads in layers],
        "conv_L_cache": key("shortconv.l_cache"),
        "conv_bias": key.has("shortconv.in_proj.bias"),
        "norm_eps": key("attention.layer_norm_rms_epsilon"),
    }


def _experts(key: Keys) -> Settings:
    return {
        "num_experts": key("expert_count"),
        "num_experts_per_tok": key("expert_used_count"),
        "moe_intermediate_size": key("expert_feed_forward_length"),
    }


def _windows(key: Keys, period: int, window: int = 0) -> Settings:
    """The pattern is a flag for each layer, or the period with which layers see everything."""
    window, pattern = key("attention.sliding_window", window), key("attention.sliding_window_pattern", period)
    flags = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(key.layers)]
    kinds = [SLIDING if flag and window else FULL for flag in flags]
    return {"sliding_window": window or key("context_length"), "layer_types": kinds}


def _turned_share(key: Keys) -> float:
    return _share(key("rope.dimension_count", key.head_size), key.head_size)


def _share(part: int, whole: int) -> float:
    """transformers multiplies it by the whole and rounds down, which must give the part again."""
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, 1)


def _rope(key: Keys, *, truncate: bool = True) -> Settings:
    """In the words that transformers 4 and 5 both take."""
    scaling = _rope_parameters(key, truncate=truncate)
    return {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": None if len(scaling) == 1 else scaling}


def _two_ropes(key: Keys, sliding_base: float) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": key("rope.freq_base_swa", sliding_base)}
    return {FULL: _rope_parameters(key), SLIDING: sliding}


def _rope_parameters(key: Keys, *, truncate: bool = True) -> Settings:
    base, kind = key("rope.freq_base", 1e4), key("rope.scaling.type", "linear")
    factor = key("rope.scaling.factor", key("rope.scale_linear", 1.0))
    if base <= 1 or factor > 1024:
        raise ValueError(f"its RoPE has a base of {base} and a factor of {factor}")
    if kind == "none" or (kind == "linear" and factor in (0, 1)):
        return {"rope_theta": base, **_from_divisors(key, base)}
    if kind not in ("linear", "yarn") or "rope_freqs.weight" in key.tensors:
        raise Unsupported(f"this {kind!r:.40} RoPE scaling")
    parameters = {"rope_theta": base, "rope_type": kind, "factor": factor}
    if kind == "linear":
        return parameters
    softening = key("rope.scaling.yarn_log_multiplier", None)
    yarn = {
        "original_max_position_embeddings": key("rope.scaling.original_context_length", key("context_length")),
        "beta_fast": key("rope.scaling.yarn_beta_fast", None),
        "beta_slow": key("rope.scaling.yarn_beta_slow", None),
        "attention_factor": key("rope.scaling.yarn_attn_factor", None),
        "truncate": key("rope.scaling.yarn_truncate", truncate),
        "mscale_all_dim": softening,
        "mscale": softening and 1.0,
    }
    return parameters | {name: value for name, value in yarn.items() if value is not None}


def _from_divisors(key: Keys, base: float) -> Settings:
    """Llama 3's scaling and proportional RoPE are stored as a tensor that divides the frequencies."""
    if "rope_freqs.weight" not in key.tensors:
        return {"rope_type": "default"}
    divisors = key.tensors["rope_freqs.weight"].whole()
    if divisors.shape != (key.head_size // 2,) or not (divisors > 0).all():
        raise ValueError("its tensor rope_freqs.weight does not fit its heads")
    pairs, turning, factor = len(divisors), int((divisors == 1).sum()), float(divisors.max())
    if turning == pairs:
        return {"rope_type": "default"}
    if (divisors[turning:] > 1e20).all():
        return {"rope_type": "proportional", "partial_rotary_factor": _share(turning, pairs)}
    turns = 8192 / (2 * math.pi) * base ** -(torch.arange(pairs) / pairs)  # in Llama 3's original context
    kept = ((turns - 1) / 3).clamp(0, 1)
    if not torch.allclose(divisors, 1 / ((1 - kept) / factor + kept), rtol=1e-3):
        raise Unsupported("RoPE frequencies that are not scaled as Llama 3's are")
    bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "factor": factor, **bounds}


_FAMILIES: dict[str, Callable[[Keys], Settings]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "granite": _granite,
    "olmo2": _olmo,
    "phi3": _phi3,
    **dict.fromkeys(("qwen2", "qwen2vl"), _qwen2),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), _qwen3),
    **dict.fromkeys(("qwen35", "qwen35moe"), _qwen3_5),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    "lfm3": _lfm3,
}
