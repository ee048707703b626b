"""What a config says about running its model over slots."""

from __future__ import annotations

from typing import Any

import transformers

from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.models.config import FULL, SLIDING, caps_attention, rope_type
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.masks import CHUNKED

# Hybrids whose recurrent layers have a stand-in in families/.
RECURRENT_FAMILIES = frozenset({"lfm2", "lfm2_moe", "lfm3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"})
# The tests hold each of these to transformers' own logits. Any other model proves itself in the self-check.
TESTED_FAMILIES = frozenset(
    {"falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "granite", "llama"}
    | {"mistral", "mixtral", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "starcoder2"}
    | {"gemma4_text", "gemma4_unified_text", "gpt_oss", "granitemoehybrid", "llama4_text", "ministral3", "olmo3"}
    | {"smollm3", *RECURRENT_FAMILIES}
)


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
    if text.model_type in RECURRENT_FAMILIES:
        return None
    if text.model_type == "llama4_text" and transformers.__version__.startswith("4."):
        return "needs transformers 5: in 4.55 a token's experts are weighted by other tokens' scores"
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # 4.55 marks such classes. 5.x lists their kinds of layer, or gives them a cache of their own.
    takes_cache = getattr(model_class, "_supports_default_dynamic_cache", lambda: True)()
    recurs = "recurrent" in getattr(text, "block_types", ())  # recurrent_gemma, which 4.55 leaves unmarked
    if getattr(model_class, "_is_stateful", False) or recurs or not takes_cache:
        return "keeps a recurrent state, which cannot be rolled back after a rejected draft"
    if others := set(getattr(text, "layer_types", None) or ()) - {FULL, SLIDING, CHUNKED}:
        return f"has {min(others)} layers, whose state cannot be rolled back after a rejected draft"
    if getattr(text, "alibi", False) or text.model_type in ("bloom", "mpt"):
        return "takes its positions from the cache's length (ALiBi), which rows at different slots do not share"
    if getattr(text, "use_bidirectional_attention", None) not in (None, False, "vision"):
        return "attends to later tokens too, so a draft would change the tokens before it"
    if "local" in getattr(text, "attention_layers", ()):
        return "takes its local window from the cache's length, which rows at different slots do not share"
    if text.model_type in ("doge", "moshi"):
        return "attends otherwise in a long text, depending on the tokens that are read together"
    if text.model_type == "phimoe" and rope_type(text) != "default":
        return "switches its RoPE factors for a whole batch at once"
    return None
