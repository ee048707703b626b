"""Trained drafters, by transformers' arguments: `assistant_model`, `speculation_type` and `use_mtp`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from gaudi_spec.errors import InputError, UnsupportedError, require
from gaudi_spec.loading.backends import find_backend
from gaudi_spec.loading.trained import side_files, why_no_mtp
from gaudi_spec.models.checkpoint import fetch_weights, locate, open_checkpoint
from gaudi_spec.models.tensors import StoredTensors
from gaudi_spec.models.trained.dialects import (
    MTP_FAMILIES,
    built_in_mtp,
    is_trained_drafter,
    is_trained_to_draft,
    read_drafter,
)
from gaudi_spec.models.trained.spec import DrafterSpec
from gaudi_spec.models.trained.tensors import MTP_PREFIX, DrafterTensors
from gaudi_spec.options import LoadOptions
from gaudi_spec.parallel.runner import ShardedRunner
from gaudi_spec.runners.base import Runner


@dataclass(frozen=True)
class WantedDrafter:
    """Nothing is read until it is loaded, since every call makes one."""

    read: Callable[[LoadOptions], tuple[DrafterSpec, DrafterTensors]]

    def load(self, target: Runner, options: LoadOptions) -> Runner:
        spec, tensors = self.read(options)
        backend = find_backend(target.name, options.device, sharded=isinstance(target, ShardedRunner))
        backend.check_drafter(spec, options)
        return backend.load_drafter(
            target, spec, tensors, options, options.assistant_quantize or backend.fastest_assistant
        )


def is_drafter(module: Any) -> bool:
    config = getattr(module, "config", None)
    has_config = isinstance(module, torch.nn.Module) and isinstance(config, transformers.PretrainedConfig)
    return has_config and is_trained_drafter(module.config.to_dict())


def wanted_drafter(model: Any, assistant: Any, config: Any) -> WantedDrafter | None:
    """`config` is the call's `GenerationConfig`, if it has one."""
    text = model.config.get_text_config()
    if getattr(config, "use_mtp", None):
        require(assistant is None, "use_mtp drafts with the model's own layer. Drop it, or assistant_model.")
        if text.model_type not in MTP_FAMILIES:
            raise UnsupportedError(f"use_mtp for a {text.model_type} model")
        return WantedDrafter(lambda options: _read_mtp(model, options))
    trained, name = is_drafter(assistant), type(assistant).__name__
    if not trained and is_trained_to_draft(getattr(getattr(assistant, "config", None), "__dict__", {})):
        with suppress(InputError):  # one that does not fit is an ordinary assistant
            trained = bool(read_drafter(name, assistant.config.to_dict(), text))
    if getattr(config, "speculation_type", None):
        require(
            trained and read_drafter(name, assistant.config.to_dict(), text).most_drafts,
            "speculation_type='dflash' needs a DFlash drafter as assistant_model. Pass one, or drop the argument.",
        )

    def read(options: LoadOptions) -> tuple[DrafterSpec, DrafterTensors]:
        spec = read_drafter(name, assistant.config.to_dict(), text)
        tensors = {key: one.cpu() for key, one in assistant.state_dict().items()}
        if spec.side_file:  # transformers has not loaded it
            tensors |= StoredTensors(side_files(spec, locate(assistant.name_or_path, options), options))
        return spec, DrafterTensors(name, spec, tensors)

    return WantedDrafter(read) if trained else None


def _read_mtp(model: Any, options: LoadOptions) -> tuple[DrafterSpec, DrafterTensors]:
    """transformers leaves those tensors out of the model, so they come from where it was loaded."""
    require(model.name_or_path, "use_mtp reads the model's checkpoint, and this one was not loaded from any. Drop it.")
    source = open_checkpoint(model.name_or_path, options, revision=getattr(model.config, "_commit_hash", None))
    if why := why_no_mtp(source := fetch_weights(source, options)):
        raise InputError(f"{source.name} has no MTP layer to draft with: {why}. Drop use_mtp.")
    spec = built_in_mtp(model.config.get_text_config())
    return spec, DrafterTensors("mtp", spec, StoredTensors(source.weight_files), MTP_PREFIX)
