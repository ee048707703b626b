"""The program that writes an export: `python exporter.py SOURCE OUTPUT none|int8|int4 [FLAGS]`.

It has a process of its own because optimum-intel patches torch and transformers, holds several copies of the
weights, and cannot be interrupted while it converts. It imports nothing of this package.
"""

import json
import os
import sys
import threading
from pathlib import Path

_MODEL = "openvino_model.xml"


def write(source: Path, output: Path, quantize: str, trust_remote_code: bool = False, *, exported: bool) -> None:
    """`source` is a transformers checkpoint or, if `exported`, a full-precision export that is to be quantized."""
    if not exported:
        _convert(source, output, trust_remote_code)
    if quantize != "none":
        _compress((source if exported else output) / _MODEL, output / _MODEL, quantize)


def _convert(source: Path, output: Path, trust_remote_code: bool) -> None:
    from optimum.exporters.openvino import main_export
    from optimum.exporters.openvino.__main__ import FORCE_ATTN_MODEL_CLASSES
    from optimum.intel import OVConfig

    # optimum-intel 2.2 traces gemma2 through sdpa, which leaves out its cap on attention scores.
    config = json.loads((source / "config.json").read_bytes())
    if config.get("attn_logit_softcapping"):
        FORCE_ATTN_MODEL_CLASSES[config["model_type"]] = "eager"
    main_export(
        str(source),
        output,
        task="text-generation-with-past",
        library_name="transformers",
        trust_remote_code=trust_remote_code,
        ov_config=OVConfig(),  # keeps the checkpoint's precision; with none, large models are quantized unasked
    )


def _compress(source: Path, output: Path, quantize: str) -> None:
    import nncf
    import openvino as ov

    model = ov.Core().read_model(source)
    if quantize == "int8":
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    else:
        smaller_groups = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST)
        model = nncf.compress_weights(
            model, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=128, advanced_parameters=smaller_groups
        )
    compressed = output.with_stem("compressed")  # the source may be the output, and is still mapped
    ov.save_model(model, compressed, compress_to_fp16=False)
    del model
    for suffix in (".xml", ".bin"):
        compressed.with_suffix(suffix).replace(output.with_suffix(suffix))


def _end_with_parent() -> None:
    """The parent holds our standard input open for as long as it lives."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    source, output, quantize, *flags = sys.argv[1:]
    try:
        write(Path(source), Path(output), quantize, "--trust_remote_code" in flags, exported="--exported" in flags)
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        sys.exit(f"\n{type(error).__name__}: {lines[0] if lines else ''}")
