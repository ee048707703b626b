"""From a checkpoint or a loaded model to the stock engine, over the library of its device."""

from __future__ import annotations

from typing import Any

import torch

from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import refusing, require
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.general.backend import read_own_class
from gaudi_spec.stock.batch import StockLibrary
from gaudi_spec.stock.engine import StockEngine


def load(checkpoint: Checkpoint, options: LoadOptions, prompts: PromptEncoder) -> StockEngine:
    if options.device == "hpu":
        from gaudi_spec.gaudi.stock import load_library

        return StockEngine(load_library(checkpoint, options), prompts)
    model = read_own_class(checkpoint, options)
    # A config that makes no sense ends up here, since every other runner has refused it.
    faults = ArithmeticError, LookupError, RuntimeError, TypeError, ValueError
    with refusing(f"transformers cannot run {checkpoint.name}", "Check its config.json.", *faults), torch.no_grad():
        model(input_ids=torch.tensor([[1, 2]]), use_cache=False)
    return from_model(model, options, prompts)


def from_model(model: Any, options: LoadOptions, prompts: PromptEncoder) -> StockEngine:
    """Shares the model's weights, and leaves it as it is. On a Gaudi it is a race's baseline, at its best flags."""
    if model.device.type == "hpu":
        from gaudi_spec.gaudi.stock import baseline_library

        return StockEngine(baseline_library(model, options), prompts)
    require(not options.torch_compile, "On a CPU the stock runner does not compile. Drop --torch_compile.")
    return StockEngine(StockLibrary(model, options), prompts)
