"""Each model family's config, read into an `Architecture`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gaudi_spec.errors import UnsupportedError, first_line
from gaudi_spec.models.config import quantization_settings
from gaudi_spec.models.quantized.schemes import obstacle
from gaudi_spec.runners.native.architecture import Architecture
from gaudi_spec.runners.native.families import gemma, gpt, lfm, llama, mamba, qwen
from gaudi_spec.runners.native.families.common import refuse

FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "ministral3": llama.ministral3,
    "smollm3": llama.smollm3,
    "granite": llama.granite,
    "granitemoehybrid": mamba.granite4,
    "nemotron_h": mamba.nemotron_h,
    "olmo3": llama.olmo3,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "qwen4_text": qwen.qwen4,
    "qwen4_moe_text": qwen.qwen4_moe,
    "qwen4_exp_text": qwen.qwen4_moe,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4,
    "lfm2": lfm.lfm2,
    "lfm3": lfm.lfm3,
    "gpt_oss": gpt.gpt_oss,
    "gpt_neox": gpt.gpt_neox,
    "gpt2": gpt.gpt2,
    "opt": gpt.opt,
}
_MAX_LAYERS = 1024


def describe(config: Any) -> Architecture:
    """Raises `UnsupportedError` for whatever in the config the native runner would not honour."""
    if config.model_type not in FAMILIES:
        raise UnsupportedError(f"The native runner has no {config.model_type} models, only {', '.join(FAMILIES)}.")
    refuse(not type(config).__module__.startswith(("transformers.", "optimum.")), "models with code of their own")
    if (settings := quantization_settings(config)) and (scheme := obstacle(settings, config.model_type)):
        refuse(True, f"checkpoints already quantized with {scheme}")
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    refuse(both_ways or not getattr(config, "is_causal", True), "bidirectional attention")
    refuse(config.num_hidden_layers > _MAX_LAYERS, f"more than {_MAX_LAYERS} layers")
    try:
        return FAMILIES[config.model_type](config)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"The native runner cannot make sense of this config: {first_line(error)}") from error
