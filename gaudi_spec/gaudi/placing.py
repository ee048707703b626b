"""From a checkpoint to a model on the card."""

from __future__ import annotations

import logging
from functools import cache
from typing import Any

import torch
import transformers

from gaudi_spec.errors import GaudiSpecError, first_line
from gaudi_spec.gaudi import quantization, signals, software
from gaudi_spec.gaudi.classes import adapt_transformers, share_rotary_tables, unpatched_class
from gaudi_spec.gaudi.detect import prepare_environment
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.weights import Group, read_model, use_threads

log = logging.getLogger(__name__)


def open_device(options: LoadOptions) -> None:
    prepare_environment(options)
    try:
        import habana_frameworks.torch.core  # noqa: F401 - it registers the device with torch
        from habana_frameworks.torch import hpu

        if software.uses_optimum():
            adapt_transformers()
        hpu.init()
    except (AssertionError, ImportError, OSError, RuntimeError) as error:
        raise GaudiSpecError(
            f"Cannot open the Gaudi: {first_line(error)} "
            "Another process may hold it (see hl-smi), or pip replaced the image's torch. Run gaudi-spec doctor."
        ) from error
    use_threads(options)  # the host casts, shards and quantizes the weights
    if options.gaudi.sdp_on_bf16:
        torch._C._set_math_sdp_allow_fp16_bf16_reduction(True)
    adopt_device()


def adopt_device() -> None:
    """Once the card is open, whether we opened it or the program that gave us its model."""
    signals.shield()
    signals.reclaim()
    for message in software.choices():
        _log_once(logging.INFO, message)
    for message in software.cautions():
        _log_once(logging.WARNING, message)


@cache
def _log_once(level: int, message: str) -> None:
    log.log(level, "%s", message)


def place(
    checkpoint: Checkpoint,
    options: LoadOptions,
    *,
    optimized: bool,
    assistant: bool = False,
    group: Group | None = None,
) -> Any:
    """Load in optimum-habana's class or in transformers' own. Only the target is quantized."""
    by_auto_class = optimized or not software.uses_optimum()
    keywords = {
        "model_class": transformers.AutoModelForCausalLM
        if by_auto_class
        else unpatched_class(checkpoint.config.model_type),
        "attn_implementation": options.attn_implementation or "eager",
    }
    if assistant:
        return _to_card(read_model(checkpoint, options, **keywords), checkpoint)
    quantization.before_loading(options.gaudi)
    model = quantization.read_target(checkpoint, options, group, **keywords)
    model = _to_card(quantization.apply_quant_config(model, options.gaudi), checkpoint)
    quantization.after_placing(model, checkpoint, options)
    return model


def _to_card(model: Any, checkpoint: Checkpoint) -> Any:
    from habana_frameworks.torch import hpu

    share_rotary_tables(model)
    tensors = [*model.parameters(), *model.buffers()]
    needed = sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor.device.type != "hpu")
    memory = hpu.memory_stats()
    if needed > (free := memory["Limit"] - memory["InUse"]):
        raise GaudiSpecError(
            f"Too little memory on the Gaudi for {checkpoint.name}: {needed / 1e9:.1f} GB needed, {free / 1e9:.1f} GB "
            "free. Use --bf16, FP8 or more cards."
        )
    return model.eval().to("hpu")
