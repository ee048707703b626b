"""From a checkpoint or a loaded model to a runner."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.host.memory import physical_cores, require_memory
from gaudi_spec.models.checkpoint import Checkpoint, open_weights
from gaudi_spec.models.trained.spec import DrafterSpec
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.options import PRECISIONS, LoadOptions
from gaudi_spec.runners.backend import Backend
from gaudi_spec.runners.base import Runner
from gaudi_spec.runners.native.abi import Format
from gaudi_spec.runners.native.build import load_library
from gaudi_spec.runners.native.calibration.rounding import calibrate
from gaudi_spec.runners.native.calibration.widening import Widened
from gaudi_spec.runners.native.families import describe
from gaudi_spec.runners.native.packing import Layout, pack
from gaudi_spec.runners.native.placement import pin_threads, spread_weights
from gaudi_spec.runners.native.plan import record
from gaudi_spec.runners.native.prefetch import tune
from gaudi_spec.runners.native.rescoring import with_rescored_head
from gaudi_spec.runners.native.runner import NativeRunner
from gaudi_spec.runners.native.store import Store
from gaudi_spec.runners.native.tensors import Tensors
from gaudi_spec.runners.native.trained.kinds import KINDS
from gaudi_spec.runners.native.trained.runner import NativeDrafter

# By the weights of their layers. Smaller ones would save little, and larger ones take minutes to calibrate.
_INT4_ASSISTANTS = range(10**8, 10**9)


class NativeBackend(Backend):
    fastest_assistant = "int8"

    def assistant_precision(self, checkpoint: Checkpoint) -> str:
        """int4 pays only if it is calibrated. Plain rounding loses as much in drafts as it saves in time."""
        tensors = Tensors(open_weights(checkpoint))
        matrices = Layout(record(describe(checkpoint.config), tensors, "int4")).offsets
        weights = sum(matrix.outputs * matrix.inputs for matrix in matrices if matrix.format == Format.INT4)
        return "int4" if weights in _INT4_ASSISTANTS and not tensors.quantized else self.fastest_assistant

    def check(self, config: Any, options: LoadOptions, quantize: str) -> None:
        """The first call compiles the kernels."""
        require(quantize in PRECISIONS, f"quantize must be one of {', '.join(PRECISIONS)}, not {quantize!r}.")
        if options.device == "hpu":
            raise UnsupportedError("The native runner runs only on a CPU.")
        describe(config)
        load_library()

    def load(
        self, checkpoint: Checkpoint, options: LoadOptions, quantize: str, *, assistant: bool = False
    ) -> NativeRunner:
        return _build(checkpoint.config, open_weights(checkpoint), options, quantize, checkpoint, assistant)

    def from_model(self, model: Any, options: LoadOptions, quantize: str, *, assistant: bool = False) -> NativeRunner:
        """The weights are copied, so later changes do not reach the runner. Only n-gram tables are shared."""
        return _build(model.config, model.state_dict(), options, quantize, None, assistant)

    def check_drafter(self, spec: DrafterSpec, options: LoadOptions) -> None:
        KINDS[type(spec)].describe(spec)

    def load_drafter(
        self, target: Runner, spec: DrafterSpec, tensors: DrafterTensors, options: LoadOptions, quantize: str
    ) -> NativeDrafter:
        assert isinstance(target, NativeRunner)
        return KINDS[type(spec)](target, spec, tensors, quantize)


def _build(
    config: Any,
    weights: Mapping[str, torch.Tensor],
    options: LoadOptions,
    quantize: str,
    source: Checkpoint | None,
    assistant: bool,
) -> NativeRunner:
    model, tensors, library = describe(config), Tensors(weights), load_library()
    threads, name = options.threads or physical_cores(), source.name if source else "the model"
    calibrated = quantize == "int4" and not tensors.quantized
    if calibrated:
        tensors = Widened(weights, model)
    tensors.stamp = source.stamp() if source else None
    plan = record(model, tensors, quantize)
    tensors.require_all_read(config, name)
    served = with_rescored_head(plan, tensors) if assistant else plan
    layout = Layout(served)
    smaller = {"none": "--quantize int8 or ", "int8": "--quantize int4 or ", "int4": ""}[quantize]
    require_memory(layout.nbytes, f"the weights of {name}", f"use {smaller}a smaller model")

    pin_threads(library, threads)
    tune(library, threads, layout.nbytes)

    # Unquantized weights are only reordered, which is too quick to be worth a second copy on disk.
    worth_keeping = quantize != "none" or tensors.quantized
    variant = quantize if served is plan else f"{quantize}-assistant"
    store = Store(source, variant, layout, library, threads) if source and worth_keeping else None
    packed = store.read() if store else None
    if packed is None:
        packed = pack(layout, tensors, library, threads, name)
        if calibrated:
            calibrate(model, plan, packed, tensors, library, threads, name, getattr(config, "bos_token_id", None))
        if store:
            store.write(packed)
    spread_weights(library, packed.data)
    return NativeRunner(model, served, packed, library, quantize, threads)
