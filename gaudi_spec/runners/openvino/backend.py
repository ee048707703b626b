"""From a checkpoint, an export or a loaded model to a runner. This module does not import openvino itself."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import transformers

from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.host.extras import require_extra
from gaudi_spec.models.checkpoint import Checkpoint, fetch_weights
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.backend import Backend
from gaudi_spec.runners.base import Runner
from gaudi_spec.runners.openvino.export import cached_export, export


class OpenVinoBackend(Backend):
    fastest_assistant = "int8"

    def check(self, config: Any, options: LoadOptions, quantize: str) -> None:
        require_extra("openvino", "The OpenVINO runner", "openvino")
        from gaudi_spec.runners.openvino.devices import resolve_device

        require(options.device != "hpu", "OpenVINO does not run on a Gaudi. Use --device cpu, or the original model.")
        resolve_device(options.openvino_device)
        if getattr(transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None), "_is_stateful", False):
            raise UnsupportedError(
                f"{config.model_type} keeps a recurrent state, which cannot be rolled back after a rejected draft"
            )

    def load(self, checkpoint: Checkpoint, options: LoadOptions, quantize: str, *, assistant: bool = False) -> Runner:
        """An export is used as it is, unless it has full precision and `quantize` asks for less."""
        from gaudi_spec.runners.openvino.graph import Graph
        from gaudi_spec.runners.openvino.runner import build

        if checkpoint.exported_for:
            graph = Graph(checkpoint.path, checkpoint.name)
            if quantize in ("none", graph.precision):
                return build(graph, checkpoint.config, options)
            require(
                not graph.quantized,
                f"{checkpoint.name} was exported as {graph.precision}, and cannot be quantized again to {quantize}. "
                "Give the original model, or use this one as it is.",
            )
        return build(Graph(cached_export(checkpoint, options, quantize), checkpoint.name), checkpoint.config, options)

    def from_model(self, model: Any, options: LoadOptions, quantize: str, *, assistant: bool = False) -> Runner:
        """Exported anew each time, since weights in memory have no name under which to find them again."""
        from gaudi_spec.runners.openvino.graph import Graph
        from gaudi_spec.runners.openvino.runner import build

        name = model.config.name_or_path or "the model"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # the mapping outlives the files
            source, output = Path(scratch, "source"), Path(scratch, "export")
            model.save_pretrained(source)
            export(fetch_weights(Checkpoint(name, source, model.config), options), options, quantize, output)
            return build(Graph(output, name), model.config, options)
