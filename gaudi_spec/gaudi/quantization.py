"""FP8 through Intel Neural Compressor, and the 4-bit loaders. The calls and their order are optimum-habana's."""

from __future__ import annotations

import atexit
import inspect
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from gaudi_spec.errors import GaudiSpecError, first_line, require
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.models.checkpoint import Checkpoint, load_tokenizer
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.weights import DTYPE_KEYWORD, Group, read_model

log = logging.getLogger(__name__)


def before_loading(gaudi: GaudiOptions) -> None:
    if gaudi.uses_neural_compressor:
        import habana_frameworks.torch.core as htcore

        _neural_compressor()
        htcore.hpu_set_env()


def read_target(checkpoint: Checkpoint, options: LoadOptions, group: Group | None, **keywords: Any) -> Any:
    """The target, through the loader that the flags name."""
    gaudi = options.gaudi
    require(
        not (gaudi.loader and options.peft_model),
        f"An adapter cannot be merged into what --{gaudi.loader} loads. Merge it first, or drop one of the two.",
    )
    if gaudi.load_quantized_model_with_inc or gaudi.local_quantized_inc_model_path:
        return _read_with_neural_compressor(checkpoint, options, keywords["attn_implementation"])
    if gaudi.load_quantized_model_with_autogptq:
        keywords["quantization_config"] = transformers.GPTQConfig(bits=4, use_exllama=False)
    elif gaudi.load_quantized_model_with_autoawq:
        keywords["quantization_config"] = transformers.AwqConfig(bits=4, version="hpu")
    elif gaudi.quantize_with_bnb:
        keywords["device_map"] = {"": "hpu"}
        keywords["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    elif gaudi.disk_offload:
        # Layers beyond this stay in the checkpoint's files until Neural Compressor converts them.
        keywords |= {"device_map": "auto", "max_memory": {"cpu": "10GiB"}, "offload_state_dict": True}
        keywords["offload_folder"] = folder = tempfile.mkdtemp(prefix="gaudi-spec-offload-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return read_model(checkpoint, options, group=group, **keywords)


def _read_with_neural_compressor(checkpoint: Checkpoint, options: LoadOptions, attention: str) -> Any:
    load = _neural_compressor().load
    keywords: dict[str, Any] = {
        DTYPE_KEYWORD: torch.bfloat16,
        "attn_implementation": attention,
        "trust_remote_code": options.trust_remote_code,
    }
    saved = options.gaudi.local_quantized_inc_model_path
    try:
        if not saved:
            return load(model_name_or_path=str(checkpoint.path), format="huggingface", device="hpu", **keywords)
        original = read_model(checkpoint, options, **keywords)
        return load(model_name_or_path=saved, original_model=original, format="default", device="hpu", **keywords)
    except (OSError, ValueError) as error:
        raise GaudiSpecError(
            f"Neural Compressor cannot load {saved or checkpoint.name}: {first_line(error)} "
            "Give a checkpoint that it saved, or drop the flag."
        ) from error


def apply_quant_config(model: Any, gaudi: GaudiOptions) -> Any:
    """Add observers or convert to FP8, as QUANT_CONFIG says."""
    if not gaudi.quant_config:
        return model
    library = _neural_compressor()
    config = library.FP8Config.from_json_file(gaudi.quant_config)
    try:
        model = library.prepare(model, config) if config.measure else library.convert(model, config)
    except (OSError, KeyError, ValueError) as error:
        raise GaudiSpecError(
            f"Neural Compressor cannot apply {gaudi.quant_config}: {first_line(error)} "
            "Check the file, and measure with the same model and number of cards."
        ) from error
    if not config.measure and any(weight.ndim == 3 and "experts" in name for name, weight in model.named_parameters()):
        log.warning("The experts stay out of FP8: Neural Compressor does not know transformers' fused experts.")
    return model


def after_placing(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> None:
    """Once the model is on the card, and before its first step."""
    import habana_frameworks.torch.core as htcore
    from habana_frameworks.torch import hpu

    gaudi = options.gaudi
    if gaudi.save_quantized_model_with_inc:
        _neural_compressor().save(model, gaudi.saved_model_path, format="huggingface")
        load_tokenizer(checkpoint, options).save_pretrained(gaudi.saved_model_path)
        log.info("The FP8 model is saved in %s.", gaudi.saved_model_path)
    if gaudi.const_serialization_path:
        Path(gaudi.const_serialization_path).mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(dir=gaudi.const_serialization_path)  # the bridge clears it, so it must be ours
        # The bridge at 1.19 also needs `use_compression`, which optimum-habana leaves out.
        count = len(inspect.signature(hpu.enable_const_section_serialization).parameters)
        hpu.enable_const_section_serialization(*(folder, True, False)[:count])
    if gaudi.uses_neural_compressor:
        htcore.hpu_initialize(model, mark_only_scales_as_const=True)


def finish_measuring(model: Any) -> None:
    _neural_compressor().finalize_calibration(model)
    log.info("The FP8 measurements are saved. Now run with a QUANT_CONFIG that quantizes.")


def _neural_compressor() -> Any:
    try:
        from neural_compressor.torch import quantization
    except ImportError as error:
        raise GaudiSpecError(
            f"Cannot import Intel Neural Compressor: {first_line(error)} It comes with the Gaudi container image."
        ) from error
    return quantization
