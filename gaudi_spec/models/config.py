"""Facts read from a transformers config. `text` is the language model's: `config.get_text_config()`."""

from __future__ import annotations

import inspect
from typing import Any

FP8_METHODS = ("fp8", "fbgemm_fp8", "modelopt")

FULL, SLIDING = "full_attention", "sliding_attention"
_UNSTATED_CONTEXT = 1 << 17  # recurrent and ALiBi models have no limit of their own


def max_context(text: Any) -> int:
    """The longest text that the model can read. People turn on RoPE scaling and leave the stated limit as it was."""
    stated, rope = _stated_context(text), rope_parameters(text)
    # Gemma 3 states its scaled length.
    if rope_type(text) not in ("yarn", "linear") or not rope.get("factor") or text.model_type.startswith("gemma3"):
        return stated
    return max(stated, int(rope["factor"] * (rope.get("original_max_position_embeddings") or stated)))


def attention_windows(text: Any) -> dict[str, int | None]:
    """How far back each kind of layer in the model sees."""
    window = _declared(text, "sliding_window") if getattr(text, "use_sliding_window", True) else None
    kinds = _declared(text, "layer_types") or [SLIDING if window else FULL]
    return {kind: window if kind == SLIDING else None for kind in sorted(set(kinds))}


def caps_attention(text: Any) -> bool:
    """Only eager attention applies such a cap."""
    return bool(getattr(text, "attn_logit_softcapping", None))


def quantization_method(config: Any) -> str | None:
    """How the checkpoint's weights are quantized already. A wrapper says it in its own config."""
    settings = getattr(config, "quantization_config", None)
    method = settings.get("quant_method") if isinstance(settings, dict) else getattr(settings, "quant_method", None)
    return method or "unknown" if settings else None


def quantization_settings(config: Any) -> dict[str, Any]:
    """A loaded model has them as an object."""
    settings = getattr(config, "quantization_config", None) or {}
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
    return settings if isinstance(settings, dict) else {"quant_method": None}


def rope_parameters(text: Any) -> dict[str, Any]:
    return getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}


def rope_type(text: Any) -> str:
    parameters = rope_parameters(text)
    return parameters.get("rope_type") or parameters.get("type") or "default"


def rope_switch(text: Any) -> int:
    """The length past which LongRoPE takes its long factors. transformers 4.55 does not look among the parameters."""
    name = "original_max_position_embeddings"
    return (getattr(text, "rope_parameters", None) or {}).get(name) or getattr(text, name, _stated_context(text))


def _stated_context(text: Any) -> int:
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    return next((getattr(text, name) for name in names if (getattr(text, name, 0) or 0) > 0), _UNSTATED_CONTEXT)


def _declared(config: Any, name: str) -> Any:
    """A setting that the family knows. Converted checkpoints carry stray ones, which the model ignores."""
    known = any(name in inspect.signature(kind.__init__).parameters for kind in type(config).__mro__[:-1])  # type: ignore[misc]
    return getattr(config, name, None) if known or hasattr(type(config), name) else None
