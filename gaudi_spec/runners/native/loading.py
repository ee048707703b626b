"""From a checkpoint or a loaded model to a runner."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gaudi_spec.checkpoint import Checkpoint, open_weights
from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.memory import physical_cores
from gaudi_spec.options import PRECISIONS, LoadOptions
from gaudi_spec.runners.native.build import load_library
from gaudi_spec.runners.native.families import describe
from gaudi_spec.runners.native.packing import Layout, pack
from gaudi_spec.runners.native.plan import record
from gaudi_spec.runners.native.runner import NativeRunner
from gaudi_spec.runners.native.tensors import Tensors

FASTEST_ASSISTANT = "int8"


def check(config: Any, options: LoadOptions, quantize: str) -> None:
    """Raise `UnsupportedError` unless the model can run here. The first call compiles the kernels."""
    require(quantize in PRECISIONS, f"quantize must be one of {', '.join(PRECISIONS)}, not {quantize!r}.")
    if options.device == "hpu":
        raise UnsupportedError("The native runner runs only on a CPU.")
    describe(config)
    load_library()


def load(checkpoint: Checkpoint, options: LoadOptions, quantize: str, *, assistant: bool = False) -> NativeRunner:
    return _build(checkpoint.config, open_weights(checkpoint), options, quantize, checkpoint.name)


def from_model(model: Any, options: LoadOptions, quantize: str, *, assistant: bool = False) -> NativeRunner:
    """The weights are copied, so later changes to the model do not reach the runner."""
    return _build(model.config, model.state_dict(), options, quantize, model.config.name_or_path or "the model")


def _build(
    config: Any, weights: Mapping[str, torch.Tensor], options: LoadOptions, quantize: str, name: str
) -> NativeRunner:
    check(config, options, quantize)
    model, tensors, library = describe(config), Tensors(weights), load_library()
    threads = options.threads or physical_cores()
    plan = record(model, tensors, quantize)
    packed = pack(Layout(plan), tensors, library, threads, name)
    return NativeRunner(model, plan, packed, library, quantize, threads)
