"""Which OpenVINO device runs a model, and in what arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import openvino as ov

from gaudi_spec.errors import require
from gaudi_spec.host.memory import physical_cores
from gaudi_spec.options import LoadOptions


@cache
def core() -> Any:
    return ov.Core()


def resolve_device(name: str | None) -> str:
    """One of the devices present. AUTO is settled here, since a cache must stay on one device."""
    name = (name or "CPU").upper()
    if name == "CPU":
        return name  # listing the devices would load every plug-in and its driver
    present = core().available_devices
    if name == "AUTO":
        gpus = [device for device in present if device.startswith("GPU")]
        return max(gpus, key=_is_discrete, default="CPU")
    matches = [device for device in present if name in (device, device.partition(".")[0])]
    require(
        matches,
        f"OpenVINO finds no {name} here. Give --openvino_device one of {', '.join(present)} or AUTO, "
        "or install the device's driver.",
    )
    return matches[0]


def _is_discrete(device: str) -> bool:
    return core().get_property(device, "DEVICE_TYPE") == ov.properties.device.Type.DISCRETE


@dataclass(frozen=True)
class OpenVinoDevice:
    device: str
    properties: dict[str, Any]

    def compile(self, model: Any, **properties: Any) -> Any:
        return core().compile_model(model, self.device, self.properties | properties)

    def __str__(self) -> str:
        threads = self.properties.get("INFERENCE_NUM_THREADS")
        return f"{self.device}, {threads} thread{'s' * (threads > 1)}" if threads else self.device


def place(options: LoadOptions, quantized: bool) -> OpenVinoDevice:
    """Full-precision weights get f32 throughout, so that they give transformers' tokens.

    The cache is never quantized. OpenVINO's 8-bit keys share their scales across a block of slots, through which a
    rejected draft would change the tokens around it.
    """
    device = resolve_device(options.openvino_device)
    properties: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    if device.startswith("NPU"):  # its precision is fixed
        return OpenVinoDevice(device, properties)
    if quantized:
        properties["KV_CACHE_PRECISION"] = "f16"
    else:
        properties.update(INFERENCE_PRECISION_HINT="f32", KV_CACHE_PRECISION="f32", DYNAMIC_QUANTIZATION_GROUP_SIZE=0)
    if device == "CPU":
        properties["INFERENCE_NUM_THREADS"] = options.threads or physical_cores()
    return OpenVinoDevice(device, properties)
