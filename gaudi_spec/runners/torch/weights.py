"""A checkpoint as a transformers model, in the host's memory."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Protocol

import torch
import transformers

from gaudi_spec.errors import GaudiSpecError, InputError, first_line, require
from gaudi_spec.host.extras import require_extra
from gaudi_spec.host.memory import physical_cores, require_memory
from gaudi_spec.models.checkpoint import Checkpoint, open_weights
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.checks import Ranks

DTYPE_KEYWORD = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"


class Group(Ranks, Protocol):
    """The ranks that share a target."""

    def load(self, build: Callable[[bool], Any]) -> Any:
        """This rank's shard of `build(meta)`."""


def use_threads(options: LoadOptions) -> None:
    """torch counts the machine's cores, not the container's."""
    if options.threads or "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(options.threads or min(physical_cores(), torch.get_num_threads()))


def model_dtype(options: LoadOptions) -> torch.dtype:
    return torch.bfloat16 if options.bf16 else torch.float32


def read_model(
    checkpoint: Checkpoint,
    options: LoadOptions,
    *,
    assistant: bool = False,
    group: Group | None = None,
    model_class: Any = None,
    **keywords: Any,
) -> Any:
    """The model in evaluation mode, with the target's adapter merged. `keywords` go to `from_pretrained`."""
    keywords = {DTYPE_KEYWORD: model_dtype(options), "attn_implementation": options.attn_implementation, **keywords}
    merging = options.peft_model and not assistant
    if merging:
        require_extra("peft", "--peft_model", "peft")
    model_class = model_class or transformers.AutoModelForCausalLM  # named late: it imports much that others never use
    trust = {"trust_remote_code": options.trust_remote_code}
    if model_class is transformers.AutoModelForCausalLM:
        keywords |= trust

    def build(meta: bool) -> Any:
        if meta:
            from accelerate import init_empty_weights

            config = transformers.AutoConfig.from_pretrained(checkpoint.path, **trust)
            with init_empty_weights(include_buffers=False):  # RoPE's frequencies are in no checkpoint
                return build_empty(model_class, config, **keywords)
        model = _from_pretrained(model_class, checkpoint, keywords)
        return (_merge_adapter(model, options) if merging else model).eval()

    return group.load(build) if group else build(False)


def build_empty(model_class: Any, config: Any, **keywords: Any) -> Any:
    """Auto classes and model classes name this differently."""
    return (getattr(model_class, "from_config", None) or model_class._from_config)(config, **keywords).eval()


def _from_pretrained(model_class: Any, checkpoint: Checkpoint, keywords: dict[str, Any]) -> Any:
    if not ({"device_map", "quantization_config"} & keywords.keys()):
        remedy = "use --bf16 or a smaller model" if keywords[DTYPE_KEYWORD] == torch.float32 else "use a smaller model"
        require_memory(_loaded_bytes(checkpoint, keywords[DTYPE_KEYWORD]), f"the weights of {checkpoint.name}", remedy)
    if checkpoint.weight_files:  # a snapshot may hold both kinds, and only one of them whole
        keywords = {"use_safetensors": checkpoint.weight_files[0].suffix == ".safetensors", **keywords}
    try:
        model, report = model_class.from_pretrained(checkpoint.path, output_loading_info=True, **keywords)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise GaudiSpecError(f"transformers cannot load {checkpoint.name}: {first_line(error)}") from error
    # transformers would fill these with random numbers.
    missing = sorted(report["missing_keys"])
    require(
        not missing,
        f"{checkpoint.name} lacks {len(missing)} of the tensors that its config calls for, such as {missing[:1]}. "
        "Copy the model again, with its own config.json.",
    )
    return model


def _loaded_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    stored = sum(file.stat().st_size for file in checkpoint.weight_files)
    if hasattr(checkpoint.config, "quantization_config"):
        return stored
    weights = open_weights(checkpoint)
    sample = next((weights[name] for name in weights if name.endswith(".weight")), None)
    return stored if sample is None else stored * dtype.itemsize // sample.element_size()


def _merge_adapter(model: Any, options: LoadOptions) -> Any:
    import peft

    dtype = model.dtype
    try:
        adapted = peft.PeftModel.from_pretrained(model, options.peft_model, token=options.token, torch_device="cpu")
    except Exception as error:
        raise InputError(
            f"Cannot apply the adapter {options.peft_model}: {first_line(error)} "
            "Give a PEFT adapter that was trained on this model."
        ) from None
    kind = adapted.active_peft_config
    require(
        not kind.is_prompt_learning and hasattr(type(adapted.base_model), "merge_and_unload"),
        f"{options.peft_model} is a {kind.peft_type.value} adapter, which cannot be merged into the weights. "
        "Use one that can, such as LoRA.",
    )
    merged = adapted.merge_and_unload()
    for weight in merged.parameters():  # not `.to(dtype)`, which would round RoPE's frequencies too
        weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
    return merged
