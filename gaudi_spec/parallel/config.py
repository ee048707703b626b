"""The DeepSpeed inference config, and whether a launch can shard a model. This module imports nothing heavy."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass, field
from typing import Any

from gaudi_spec.errors import refusing, require
from gaudi_spec.host.files import read_small
from gaudi_spec.models.config import FP8_METHODS, quantization_method
from gaudi_spec.options import LoadOptions

log = logging.getLogger(__name__)

_IS_BF16 = {"bf16": True, "bfloat16": True, "fp32": False, "float32": False, "float": False}
_ALIASES = {"tp": "tensor_parallel", "kernel_inject": "replace_with_kernel_inject"}
_MUST_BE_OFF = {
    "replace_with_kernel_inject": "DeepSpeed's kernels have a cache of their own, which cannot take back a draft",
    "enable_cuda_graph": "the runner captures its own graphs, with --use_hpu_graphs",
}
# These have a layer each for queries, keys and values, and take the number of heads from its size.
_UNEVEN_FAMILIES = (
    *("gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "mixtral"),
    *("qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
# DeepSpeed cannot split these, so slicing.py does.
SLICED_FAMILIES = ("gemma4_text", "gemma4_unified_text", "qwen3_5_moe_text", "qwen3_5_text")
# Sharded, these give the logits that they give whole.
TESTED_FAMILIES = (*_UNEVEN_FAMILIES, *SLICED_FAMILIES, "falcon", "gpt_neox", "gptj", "opt", "phi", "starcoder2")
# DeepSpeed splits each linear layer in the same way, and nothing else.
_UNSHARDABLE_FAMILIES = {
    family: obstacle
    for obstacle, families in {
        "fused projections": ("gpt2", "gpt_bigcode", "granitemoehybrid", "phi3"),
        "norms across all heads": ("olmo2", "olmo3"),
        "attention sinks": ("gpt_oss",),
        "routers": ("llama4_text",),
        "layers with different heads": ("gemma4_text", "gemma4_unified_text"),
        "convolutions": ("lfm2", "lfm2_moe", "lfm3"),
        "DeltaNet layers": ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    }.items()
    for family in families
}


@dataclass(frozen=True)
class Sharding:
    bf16: bool
    keep_module_on_host: bool = False  # until it has been quantized
    tensor_parallel: dict[str, Any] = field(default_factory=dict)  # DeepSpeed's section of that name


def read_sharding(options: LoadOptions, ranks: int) -> Sharding:
    """From `options.deepspeed_config`. What it leaves out follows from the launch and the options."""
    name = options.deepspeed_config
    settings = {} if name is None else _read(name)
    for key, reason in _MUST_BE_OFF.items():
        require(not settings.pop(key, False), f"{name} turns on {key}. Set it to false: {reason}.")

    section = settings.pop("tensor_parallel", {})
    require(
        isinstance(section, dict) and section.keys() <= {"tp_size", "tp_grain_size", "enabled"},
        f'In {name}, tensor_parallel must be like {{"tp_size": 8}}, with tp_grain_size if you wish.',
    )
    require(section.pop("enabled", True) is True, f"{name} turns tensor_parallel off. Launch one rank instead.")
    section.setdefault("tp_size", settings.pop("mp_size", ranks))
    for key, value in section.items():
        require(type(value) is int and value > 0, f"In {name}, {key} must be a positive whole number, not {value!r}.")
    size = section["tp_size"]
    require(
        size == ranks,
        f"{name} shards the model over {size} ranks, but {ranks} {'is' if ranks == 1 else 'are'} running. "
        f"Start it with `deepspeed --num_gpus {size}`, or choose another config.",
    )

    dtype = settings.pop("dtype", "bf16" if options.bf16 else "fp32")
    bf16 = _IS_BF16.get(str(dtype).lower().removeprefix("torch."))
    require(bf16 is not None, f"{name} has dtype {dtype!r}. Use bf16 or fp32; FP8 comes from QUANT_CONFIG.")
    require(bf16 or not options.bf16, f"{name} has dtype {dtype}, against --bf16. Drop one of them.")
    on_host = settings.pop("keep_module_on_host", False)
    require(isinstance(on_host, bool), f"In {name}, keep_module_on_host must be true or false.")
    require(
        not settings,
        f"{name} has {', '.join(sorted(settings))}, which would have no effect here. "
        "An inference config takes dtype, tensor_parallel and keep_module_on_host; see ds_configs/.",
    )
    return Sharding(bool(bf16), on_host, section)


def check_shardable(config: Any, options: LoadOptions, ranks: int) -> None:
    """Refuse, before any weights are fetched, what cannot run on this many ranks."""
    alone = "or start one process, without the launcher"
    require(
        options.runner in ("auto", "torch"),
        f"The {options.runner} runner cannot be sharded over {ranks} ranks. Use --runner torch, {alone}.",
    )
    expanded = quantization_method(config) in (None, *FP8_METHODS)  # as each layer is read
    require(
        expanded and options.quantize == "none" and not options.gaudi.loader,
        f"DeepSpeed shards only unquantized weights. Use those, with QUANT_CONFIG for FP8 on a Gaudi, {alone}.",
    )
    text = config.get_text_config()
    family = text.model_type
    if family in SLICED_FAMILIES:
        _check_slices(text, ranks)
        return
    check_family(family)
    heads = _key_value_heads(text)
    require(
        heads is None or ranks <= heads,
        f"The model cannot be split over {ranks} ranks: each needs a key-value head, and it has {heads}. "
        f"Use at most {heads}.",
    )
    require(
        heads is None or heads % ranks == 0 or family in _UNEVEN_FAMILIES,
        f"The model cannot be split over {ranks} ranks: {family} needs its {heads} key-value heads shared evenly. "
        f"Use a number that divides {heads}.",
    )
    if family not in TESTED_FAMILIES:
        log.warning("Sharding is untested for %s models. Compare a short answer with that of one process.", family)


def _check_slices(text: Any, ranks: int) -> None:
    """Ranks may share a key-value head, so there can be more of them than of those."""
    kv_heads = {layer.num_key_value_heads for layer in text.per_layer_config}
    divided = (text.num_attention_heads, getattr(text, "linear_num_key_heads", 0))
    fitting = [
        count
        for count in range(1, text.num_attention_heads + 1)
        if not any(heads % count for heads in divided) and not any(max(count, kv) % min(count, kv) for kv in kv_heads)
    ]
    require(
        ranks in fitting,
        f"The model's heads cannot be shared evenly by {ranks} ranks. Use one of {', '.join(map(str, fitting))}.",
    )


def check_family(family: str) -> None:
    """Whether DeepSpeed can shard it."""
    require(
        family not in _UNSHARDABLE_FAMILIES,
        f"DeepSpeed cannot shard {family} models, because of their {_UNSHARDABLE_FAMILIES.get(family)}. "
        "Choose another, or start one process, without the launcher.",
    )


def _key_value_heads(config: Any) -> int | None:
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        return 1
    names = ("num_key_value_heads", "num_kv_heads", "num_attention_heads")
    return next((getattr(config, name) for name in names if getattr(config, name, None)), None)


def _read(name: str) -> dict[str, Any]:
    with refusing(f"Cannot read the DeepSpeed config {name}", "See ds_configs/."):
        settings = json.loads(read_small(name, megabytes=1))  # from bytes, it detects UTF-16 and a byte order mark
    require(isinstance(settings, dict), f"The DeepSpeed config {name} is not a JSON object. See ds_configs/.")
    return {_ALIASES.get(key, key): value for key, value in settings.items()}
