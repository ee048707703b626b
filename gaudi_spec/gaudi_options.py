"""Settings that only matter on an HPU. This module imports nothing heavy."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

from gaudi_spec.errors import require

LOADERS = (
    "load_quantized_model_with_autogptq",
    "load_quantized_model_with_autoawq",
    "quantize_with_bnb",
    "load_quantized_model_with_inc",
    "local_quantized_inc_model_path",
    "disk_offload",
)
# These tune optimum-habana's own `generate`. The torch runner has a static cache, fixed shapes and trimmed logits
# already, and a causal flash mask or a fast softmax would misjudge a window of drafts.
STOCK_ONLY = (
    "reuse_cache",
    "trim_logits",
    "bucket_size",
    "bucket_internal",
    "reduce_recompile",
    "clear_hpu_graphs_cache",
    "flash_attention_causal_mask",
    "flash_attention_fast_softmax",
    "use_flex_attention",
    "attn_batch_split",
    "decode_attn_batch_split",
)


@dataclass(frozen=True)
class GaudiOptions:
    """Fields are named after the flags of optimum-habana's `run_generation.py`."""

    use_hpu_graphs: bool = False
    limit_hpu_graphs: bool = False  # read prompts outside graphs, to save memory
    clear_hpu_graphs_cache: bool = False

    reuse_cache: bool = False
    trim_logits: bool = False
    bucket_size: int = -1
    bucket_internal: bool = False
    reduce_recompile: bool = False

    attn_softmax_bf16: bool = False
    sdp_on_bf16: bool = False
    use_flash_attention: bool = False
    flash_attention_recompute: bool = False
    flash_attention_causal_mask: bool = False
    flash_attention_fast_softmax: bool | None = None  # None: on with flash attention
    use_flex_attention: bool = False
    attn_batch_split: int = 1
    decode_attn_batch_split: int = 1

    regional_compile: bool = False
    force_static_compile: bool = False
    cache_size_limit: int | None = None
    dynamo_specialize_float: bool = False
    dynamo_allow_unspec_int_on_nn_module: bool = True

    quant_config: str | None = field(default_factory=lambda: os.environ.get("QUANT_CONFIG") or None)
    load_quantized_model_with_autogptq: bool = False
    load_quantized_model_with_autoawq: bool = False
    quantize_with_bnb: bool = False
    load_quantized_model_with_inc: bool = False
    local_quantized_inc_model_path: str | None = None
    disk_offload: bool = False
    save_quantized_model_with_inc: bool = False
    saved_model_path: str = "inc_quantized_model"
    const_serialization_path: str | None = None

    profiling_warmup_steps: int = 0
    profiling_steps: int = 0
    profiling_record_shapes: bool = False
    profile_whole_sequences: bool = False

    def __post_init__(self) -> None:
        lowest = {
            "attn_batch_split": 1,
            "decode_attn_batch_split": 1,
            "profiling_warmup_steps": 0,
            "profiling_steps": 0,
        }
        if self.cache_size_limit is not None:
            lowest["cache_size_limit"] = 1
        for name, low in lowest.items():
            value = getattr(self, name)
            require(isinstance(value, int) and value >= low, f"--{name} must be at least {low}, not {value!r}.")
        require(self.bucket_size > 0 or not self.reduce_recompile, "--reduce_recompile needs a positive --bucket_size.")
        require(self.bucket_size > 0 or not self.bucket_internal, "--bucket_internal needs a positive --bucket_size.")

        loaders = [f"--{name}" for name in LOADERS if getattr(self, name)]
        require(len(loaders) < 2, f"{' and '.join(loaders)} each load the model in their own way: keep one.")
        for name in ("load_quantized_model_with_autogptq", "load_quantized_model_with_autoawq", "quantize_with_bnb"):
            require(
                not (self.quant_config and getattr(self, name)),
                f"QUANT_CONFIG (FP8) cannot be combined with --{name}: unset it, or drop the flag.",
            )
        for name in ("disk_offload", "save_quantized_model_with_inc"):
            require(self.quant_config or not getattr(self, name), f"--{name} is for FP8: set QUANT_CONFIG too.")

    @property
    def loader(self) -> str | None:
        """The field that says how the target's weights are read, if not in the ordinary way."""
        return next((name for name in LOADERS if getattr(self, name)), None)

    @property
    def uses_neural_compressor(self) -> bool:
        return bool(self.quant_config or self.load_quantized_model_with_inc or self.local_quantized_inc_model_path)

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        defaults = {item.name: item.default for item in fields(self)} | {"quant_config": None}
        return {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}
