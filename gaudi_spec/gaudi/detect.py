"""Is there a Gaudi, and how must the process be set up for it? This module imports no torch."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.gaudi.flags import check_flags
from gaudi_spec.gaudi.quant_config import check_quant_config
from gaudi_spec.host import launch
from gaudi_spec.options import LoadOptions

SOFTWARE = "1.24"  # the release that optimum-habana 1.21 was validated on
IMAGE = "vault.habana.ai/gaudi-docker/1.24.0/ubuntu24.04/habanalabs/pytorch-installer-2.10.0"
OVERRIDE = "GAUDI_SPEC_ANY_VERSION"
_LOADER_PACKAGES = {
    "load_quantized_model_with_autogptq": ("auto_gptq", "AutoGPTQ"),
    "load_quantized_model_with_autoawq": ("awq", "AutoAWQ"),
    "quantize_with_bnb": ("bitsandbytes", "bitsandbytes"),
}
_HABANA_VENDOR = "0x1da3"
_ACCELERATORS = Path("/sys/class/accel")


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def software_version() -> str | None:
    """The version of Intel's PyTorch bridge."""
    return installed("habana-torch-plugin")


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
    version = software_version()
    if not card_count():
        return (
            "No Gaudi was found: hl-smi lists no card. Use --device cpu; or, on a Gaudi machine, load the habanalabs "
            "driver and start the container with --runtime=habana -e HABANA_VISIBLE_DEVICES=all."
        )
    if version is None:
        return f"There is a Gaudi, but this Python lacks Intel's PyTorch bridge. Run in {IMAGE}, or use --device cpu."
    if release(version) != SOFTWARE and not os.environ.get(OVERRIDE):
        return (
            f"Gaudi software {version} is installed, but optimum-habana and gaudi-spec are made for {SOFTWARE}. "
            f"Run in {IMAGE}; or set {OVERRIDE}=1 to try this one, relying on the start-up self-check."
        )
    return None


def optimum_problem() -> str | None:
    """Why optimum-habana cannot be used, with the way out."""
    for package, wanted in (("optimum-habana", "1.21"), ("transformers", "4.55")):
        version = installed(package)
        if version is None or (release(version) != wanted and not os.environ.get(OVERRIDE)):
            return (
                f"A Gaudi needs {package} {wanted}, but {version or 'none'} is installed. "
                'In the project\'s folder, run scripts/setup_gaudi.sh, or pip install ".[gaudi]".'
            )
    return None


def release(version: str) -> str:
    """1.24 from 1.24.0.1007 or 1.24.0-abcdef."""
    match = re.search(r"\d+\.\d+", version)
    return match[0] if match else version


def resolve_device(options: LoadOptions) -> str:
    """Either "cpu" or "hpu". A Gaudi that is there but cannot be used is an error, not a silent move to the CPU."""
    on_gaudi = options.device == "auto" and options.runner in ("auto", "torch", "stock") and card_count() > 0
    device = "hpu" if options.device == "hpu" or on_gaudi else "cpu"
    if device == "hpu" and (problem := hpu_problem()):
        raise GaudiSpecError(problem)
    check_flags(options, device)
    return device


def lazy_mode() -> bool:
    return os.environ.get("PT_HPU_LAZY_MODE", "0").strip().lower() not in ("0", "false")


def prepare_environment(options: LoadOptions) -> str:
    """Resolve the device and set what the bridge reads when torch is imported. The user's own settings win."""
    device = resolve_device(options)
    if device != "hpu":
        return device
    if problem := optimum_problem():
        raise GaudiSpecError(problem)
    gaudi = options.gaudi
    module, package = _LOADER_PACKAGES.get(gaudi.loader or "", (None, None))
    if module and find_spec(module) is None:
        raise GaudiSpecError(f"--{gaudi.loader} needs {package}. docs/gaudi.md says how to install it.")
    # To share weights, the bridge keeps every parameter that it has seen: the whole of a model that is then sharded
    # or quantized. Releases differ in the variable's name.
    settings = {"PT_HPU_WEIGHT_SHARING": "0", "EXPERIMENTAL_WEIGHT_SHARING": "FALSE"}
    if "habana_frameworks.torch" not in sys.modules:  # after that, the mode is fixed
        settings["PT_HPU_LAZY_MODE"] = "0" if options.torch_compile else "1"
    if launch.world_size() > 1:
        settings["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"
    if gaudi.quant_config:
        check_quant_config(gaudi)
        settings["QUANT_CONFIG"] = gaudi.quant_config  # optimum-habana's classes look for it
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    if options.torch_compile and lazy_mode():
        raise GaudiSpecError("--torch_compile needs eager mode, but PT_HPU_LAZY_MODE is 1. Unset it, or drop the flag.")
    if gaudi.use_hpu_graphs and not options.torch_compile and not lazy_mode():
        raise GaudiSpecError(
            "--use_hpu_graphs needs lazy mode. Set PT_HPU_LAZY_MODE=1 before torch is imported, or use --torch_compile."
        )
    return device
