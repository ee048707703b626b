"""The OpenVINO runner: models exported by optimum-intel, on Intel CPUs, GPUs and NPUs."""

import os

# Importing openvino or nncf would report to Google Analytics. The exporter's process inherits this.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

from gaudi_spec.runners.openvino.loading import FASTEST_ASSISTANT, check, from_model, load

__all__ = ["FASTEST_ASSISTANT", "check", "from_model", "load"]
