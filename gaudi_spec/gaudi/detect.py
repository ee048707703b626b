"""Is there a Gaudi, and how must the process be set up for it? This module imports no torch."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.gaudi import signals, software
from gaudi_spec.gaudi.flags import check_flags
from gaudi_spec.gaudi.quant_config import check_quant_config
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.host import launch
from gaudi_spec.options import LoadOptions

_LOADER_PACKAGES = {
    "load_quantized_model_with_autogptq": ("auto_gptq", "AutoGPTQ"),
    "load_quantized_model_with_autoawq": ("awq", "AutoAWQ"),
    "quantize_with_bnb": ("bitsandbytes", "bitsandbytes"),
}
# transformers 5 has dropped AutoGPTQ, and it is optimum-habana that adapts AWQ to the card. Neural Compressor 3.7
# loads through private functions of transformers 4.
_NEED_OPTIMUM = (
    "load_quantized_model_with_autogptq",
    "load_quantized_model_with_autoawq",
    "load_quantized_model_with_inc",
    "local_quantized_inc_model_path",
    "save_quantized_model_with_inc",
    "disk_offload",
)
_HABANA_VENDOR = "0x1da3"
_ACCELERATORS = Path("/sys/class/accel")


def hl_smi(*fields: str) -> list[list[str]]:
    """These fields for each card; nothing if `hl-smi` is missing or fails."""
    program = shutil.which("hl-smi")
    if not program:
        return []
    command = [program, "-Q", ",".join(fields), "-f", "csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[cell.strip() for cell in line.split(",")] for line in output.splitlines() if line.strip()]
    return [row for row in rows if len(row) == len(fields)]


@cache
def card_count() -> int:
    """Counted without acquiring a card. Other makers' accelerators are listed under /sys/class/accel too."""
    vendors = _ACCELERATORS.glob("accel[0-9]*/device/vendor")
    return len(hl_smi("module_id", "name")) or sum(path.read_text().strip() == _HABANA_VENDOR for path in vendors)


def hpu_problem() -> str | None:
    """Why no HPU can be used, with the way out."""
    if not card_count():
        return (
            "No Gaudi was found: hl-smi lists no card. Use --device cpu; or, on a Gaudi machine, load the habanalabs "
            "driver and start the container with --runtime=habana -e HABANA_VISIBLE_DEVICES=all."
        )
    if software.bridge_version() is None:
        return (
            "There is a Gaudi, but this Python lacks Intel's PyTorch bridge. Run in the container image of the "
            f"driver's release, such as {software.IMAGE}, or use --device cpu."
        )
    return None


def resolve_device(options: LoadOptions) -> str:
    """Either "cpu" or "hpu". A Gaudi that is there but cannot be used is an error, not a silent move to the CPU."""
    on_gaudi = options.device == "auto" and options.runner in ("auto", "torch", "general", "stock") and card_count() > 0
    device = "hpu" if options.device == "hpu" or on_gaudi else "cpu"
    if device == "hpu" and (problem := hpu_problem()):
        raise GaudiSpecError(problem)
    check_flags(options, device)
    return device


def lazy_mode() -> bool:
    """As the bridge reads it. Until release 1.21 it was the default."""
    older = software.release(software.bridge_version() or "") in ("1.19", "1.20")
    return os.environ.get("PT_HPU_LAZY_MODE", "1" if older else "0").strip().lower() not in ("0", "false")


def prepare_environment(options: LoadOptions) -> str:
    """Resolve the device and set what the bridge reads when torch is imported. The user's own settings win."""
    device = resolve_device(options)
    if device != "hpu":
        return device
    gaudi = options.gaudi
    _check_loader(gaudi)
    # To share weights, the bridge keeps every parameter that it has seen: the whole of a model that is then sharded
    # or quantized. Releases differ in the variable's name.
    settings = {"PT_HPU_WEIGHT_SHARING": "0", "EXPERIMENTAL_WEIGHT_SHARING": "FALSE"}
    if "habana_frameworks.torch" not in sys.modules:  # after that, the mode is fixed
        settings["PT_HPU_LAZY_MODE"] = "0" if software.compiles(options) else "1"
    if launch.world_size() > 1 and software.has_lazy_mode():
        settings["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"
    if gaudi.quant_config:
        check_quant_config(gaudi)
        settings["QUANT_CONFIG"] = gaudi.quant_config  # optimum-habana's classes look for it
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    check_mode(options)
    signals.shield()
    return device


def check_mode(options: LoadOptions) -> None:
    """Refuse a PT_HPU_LAZY_MODE that contradicts the flags, or the installed torch."""
    if lazy_mode() and not software.has_lazy_mode():
        raise GaudiSpecError(
            f"PT_HPU_LAZY_MODE is 1, but torch {software.installed('torch')} is upstream's, which has no lazy mode. "
            "Set it to 0, or use the image with Intel's torch."
        )
    if options.torch_compile and lazy_mode():
        raise GaudiSpecError("--torch_compile needs eager mode, but PT_HPU_LAZY_MODE is 1. Unset it, or drop the flag.")
    if software.captures_graphs(options) and not lazy_mode():
        raise GaudiSpecError(
            "--use_hpu_graphs needs lazy mode. Set PT_HPU_LAZY_MODE=1 before torch is imported, or use --torch_compile."
        )


def _check_loader(gaudi: GaudiOptions) -> None:
    needs_optimum = next((name for name in _NEED_OPTIMUM if getattr(gaudi, name)), None)
    if needs_optimum and (reason := software.why_not_optimum()):
        raise GaudiSpecError(
            f"--{needs_optimum} works only with optimum-habana and transformers 4.55, and {reason}. "
            "Run scripts/setup_gaudi.sh --optimum-habana, or drop the flag: QUANT_CONFIG alone gives FP8."
        )
    module, package = _LOADER_PACKAGES.get(gaudi.loader or "", (None, None))
    if module and find_spec(module) is None:
        raise GaudiSpecError(f"--{gaudi.loader} needs {package}. docs/gaudi.md says how to install it.")
