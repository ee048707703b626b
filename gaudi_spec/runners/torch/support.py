"""What a config says about running its model over slots."""

from __future__ import annotations

import inspect
from typing import Any

import transformers

from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.options import LoadOptions

# The tests hold each of these to transformers' own logits. Any other model proves itself in the self-check.
TESTED_FAMILIES = frozenset(
    {"falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "granite", "llama"}
    | {"mistral", "mixtral", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "starcoder2"}
)
FULL, SLIDING = "full_attention", "sliding_attention"
_UNSTATED_CONTEXT = 2048


def check(config: Any, options: LoadOptions, quantize: str) -> None:
    """Raise `UnsupportedError` if the config alone shows that this runner cannot execute the model."""
    require(
        quantize == "none",
        f"The torch runner has no {quantize} weights. Leave the quantize option out. Quantizing takes the native "
        "runner on a CPU, and FP8 (QUANT_CONFIG) or a 4-bit checkpoint on a Gaudi.",
    )
    require(
        options.attn_implementation in (None, "eager", "sdpa"),
        f"--attn_implementation {options.attn_implementation} takes no mask over a static cache. Use eager or sdpa "
        "(on a Gaudi, --use_flash_attention), or --runner stock.",
    )
    text = config.get_text_config()
    require(
        options.attn_implementation != "sdpa" or not caps_attention(text),
        f"sdpa leaves out {text.model_type}'s cap on attention scores. Use --attn_implementation eager.",
    )
    if reason := _obstacle(config, text):
        raise UnsupportedError(f"{config.model_type} {reason}")


def _obstacle(config: Any, text: Any) -> str | None:
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # 4.55 marks such classes. 5.x lists their kinds of layer, or gives them a cache of their own.
    takes_cache = getattr(model_class, "_supports_default_dynamic_cache", lambda: True)()
    recurs = "recurrent" in getattr(text, "block_types", ())  # recurrent_gemma, which 4.55 leaves unmarked
    if getattr(model_class, "_is_stateful", False) or recurs or not takes_cache:
        return "keeps a recurrent state, which cannot be rolled back after a rejected draft"
    if others := set(getattr(text, "layer_types", None) or ()) - {FULL, SLIDING}:
        return f"has {min(others)} layers, whose state cannot be rolled back after a rejected draft"
    if getattr(text, "alibi", False) or text.model_type in ("bloom", "mpt"):
        return "takes its positions from the cache's length (ALiBi), which rows at different slots do not share"
    if "local" in getattr(text, "attention_layers", ()):
        return "takes its local window from the cache's length, which rows at different slots do not share"
    if text.model_type == "phimoe" and rope_type(text) != "default":
        return "switches its RoPE factors for a whole batch at once"
    return None


def caps_attention(text: Any) -> bool:
    """Only eager attention applies such a cap."""
    return bool(getattr(text, "attn_logit_softcapping", None))


def max_context(text: Any) -> int:
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    return next((getattr(text, name) for name in names if getattr(text, name, None)), _UNSTATED_CONTEXT)


def attention_windows(text: Any) -> dict[str, int | None]:
    """How far back each kind of layer in the model sees."""
    window = _declared(text, "sliding_window") if getattr(text, "use_sliding_window", True) else None
    kinds = _declared(text, "layer_types") or [SLIDING if window else FULL]
    return {kind: window if kind == SLIDING else None for kind in sorted(set(kinds))}


def rope_parameters(text: Any) -> dict[str, Any]:
    return getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}


def rope_type(text: Any) -> str:
    parameters = rope_parameters(text)
    return parameters.get("rope_type") or parameters.get("type") or "default"


def _declared(config: Any, name: str) -> Any:
    """A setting that the family knows. Converted checkpoints carry stray ones, which the model ignores."""
    known = any(name in inspect.signature(kind.__init__).parameters for kind in type(config).__mro__[:-1])  # type: ignore[misc]
    return getattr(config, name, None) if known or hasattr(type(config), name) else None
