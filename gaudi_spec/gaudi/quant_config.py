"""The JSON file that QUANT_CONFIG names. This module imports nothing heavy."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gaudi_spec.errors import InputError, first_line, require
from gaudi_spec.gaudi_options import GaudiOptions


def measuring(gaudi: GaudiOptions) -> bool:
    """Whether this run calibrates FP8 scales. It must then decode plainly, so that only real text is measured."""
    return gaudi.quant_config is not None and _read(gaudi.quant_config)["mode"] == "MEASURE"


def check_quant_config(gaudi: GaudiOptions) -> None:
    """Find before the weights load what Neural Compressor would find after, or pass over in silence."""
    path = str(gaudi.quant_config)
    config = _read(path)
    require(
        config["mode"] == "QUANTIZE" or not gaudi.save_quantized_model_with_inc,
        f"QUANT_CONFIG={path} only measures, so there is no quantized model to save. Save in the run that quantizes.",
    )
    method = config.get("scale_method", "maxabs_hw")
    needs_none = config.get("dynamic_quantization") or not isinstance(method, str)
    if config["mode"] == "MEASURE" or needs_none or method.lower() in ("unit_scale", "hw_aligned_single_scale"):
        return
    stem = Path(config.get("dump_stats_path", "stats"))
    require(
        any(stem.parent.glob(f"{stem.name}_hooks_*.npz")),
        f"QUANT_CONFIG={path} quantizes from measurements, but there is no {stem}_hooks_*.npz. "
        "Measure first, from this folder: scripts/fp8.sh measure, followed by the same arguments.",
    )


def _read(path: str) -> dict[str, Any]:
    try:
        config = json.loads(Path(path).read_text(encoding="utf-8"))  # as Neural Compressor reads it
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read QUANT_CONFIG={path}: {first_line(error)} "
            "Name a JSON file in plain UTF-8, such as those in quantization_config/, or unset it."
        ) from None
    require(
        isinstance(config, dict) and config.get("mode") in ("MEASURE", "QUANTIZE"),
        f'QUANT_CONFIG={path} needs "mode": "MEASURE" or "QUANTIZE", in capitals.',
    )
    return config
