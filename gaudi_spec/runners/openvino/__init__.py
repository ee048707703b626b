"""The OpenVINO runner: models exported by optimum-intel, on Intel CPUs, GPUs and NPUs."""

import os

# Importing openvino or nncf would report to Google Analytics. The exporter's process inherits this.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
