"""From a trained drafter's name to all of it but its weights."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gaudi_spec.errors import InputError, UnsupportedError, require
from gaudi_spec.loading.choose import RunnerChoice
from gaudi_spec.options import LoadOptions

if TYPE_CHECKING:
    from torch import Tensor

    from gaudi_spec.models.checkpoint import Checkpoint
    from gaudi_spec.models.trained.spec import DrafterSpec
    from gaudi_spec.runners.base import Runner
    from gaudi_spec.runners.trained import TrainedRunner

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedDrafter:
    """It runs where the target does, as it reads the target's states."""

    name: str
    checkpoint: Checkpoint  # for a built-in layer, the target's
    target: Checkpoint
    spec: DrafterSpec
    choice: RunnerChoice  # the target's
    prefix: str = ""  # of its tensors' names
    optional: bool = False  # it was not asked for by name, so lookup may take its place
    tensors: Mapping[str, Tensor] | None = None  # those of a GGUF file, which has been read already
    tokenizer: None = None  # it has the target's

    def checked(self) -> PreparedDrafter:
        try:
            self.choice.drafter_backend().check_drafter(self.spec, self.choice.options)
        except UnsupportedError as error:
            raise InputError(self._refusal(error)) from None
        return self

    def fetch(self) -> PreparedDrafter:
        from gaudi_spec.models.checkpoint import fetch_weights

        if self.tensors:
            return self
        fetched = fetch_weights(self.checkpoint, self.choice.options)
        files = (*fetched.weight_files, *side_files(self.spec, fetched, self.choice.options))
        return replace(self, checkpoint=replace(fetched, weight_files=files))

    def load(self, target: Runner) -> TrainedRunner | None:
        from gaudi_spec.models.checkpoint import fetch_weights, open_drafter_weights, open_weights
        from gaudi_spec.models.trained.tensors import DrafterTensors

        tensors = DrafterTensors(
            self.name, self.spec, self.tensors or open_drafter_weights(self.checkpoint), self.prefix
        )
        backend, options = self.choice.drafter_backend(target), self.choice.options
        try:
            backend.check_drafter(self.spec, options)  # again, since the target may have gone to another runner
            tensors.drop_copies(open_weights(fetch_weights(self.target, options)))
            quantize = options.assistant_quantize or backend.fastest_assistant
            runner = backend.load_drafter(target, self.spec, tensors, options, quantize)
        except (UnsupportedError, InputError) as error:
            require(self.optional, self._refusal(error))
            _log.warning("Drafts come from lookup: %s", self._refusal(error))
            return None
        _log.info("Assistant %s: %s runner (%s).", self.name, runner.name, runner.description)
        return runner

    def _refusal(self, error: Exception) -> str:
        return f"{self.name} cannot be the assistant. {error} Choose another, or none."


def prepare_drafter(checkpoint: Checkpoint, target: Checkpoint, choice: RunnerChoice) -> PreparedDrafter | None:
    """None if the checkpoint is to be an ordinary assistant."""
    from gaudi_spec.models.checkpoint import stored_config
    from gaudi_spec.models.trained.dialects import is_trained_drafter, is_trained_to_draft, read_drafter

    stored, tensors, text = stored_config(checkpoint), None, target.config.get_text_config()
    if checkpoint.weight_files:
        from gaudi_spec.models.gguf.drafter import read_gguf_drafter

        stored, tensors = read_gguf_drafter(checkpoint.weight_files, text.vocab_size) or ({}, None)
    if not is_trained_to_draft(stored):
        return None
    try:
        spec = read_drafter(checkpoint.name, stored, text)
        return PreparedDrafter(checkpoint.name, checkpoint, target, spec, choice, tensors=tensors).checked()
    except InputError as error:
        if is_trained_drafter(stored):
            raise
        _log.warning("%s drafts a token a step, as an ordinary assistant: %s", checkpoint.name, error)
        return None


def side_files(spec: DrafterSpec, checkpoint: Checkpoint, options: LoadOptions) -> list[Path]:
    from gaudi_spec.models.hub import fetch_file

    if not (file := spec.side_file):
        return []
    name, folder = checkpoint.name, checkpoint.path
    found = (folder / file).is_file() or (checkpoint.from_hub and fetch_file(name, folder, file, options.token))
    require(found, f"{name} lacks {file}, with which it reads the target's states. Download or copy that too.")
    return [folder / file]


def why_no_mtp(target: Checkpoint) -> str | None:
    """Converted checkpoints often keep the config's key and drop the tensors, so those decide where they are known."""
    from gaudi_spec.models.checkpoint import stored_names
    from gaudi_spec.models.trained.dialects import MTP_FAMILIES
    from gaudi_spec.models.trained.tensors import MTP_PREFIX

    config = target.config.get_text_config()
    if config.model_type not in MTP_FAMILIES:
        return f"it is a {config.model_type} model, and MTP is read only for Qwen3-Next, Qwen3.5 to 3.8 and Qwen4"
    if (names := stored_names(target)) is None:
        named = any(getattr(config, key, 0) for key in ("mtp_num_hidden_layers", "num_mtp_layers"))
        return None if named else "its config names no MTP layer"
    return None if any(name.startswith(MTP_PREFIX) for name in names) else "it was saved without its mtp.* tensors"


def prepare_mtp(target: Checkpoint, choice: RunnerChoice) -> PreparedDrafter:
    from gaudi_spec.models.trained.dialects import built_in_mtp
    from gaudi_spec.models.trained.tensors import MTP_PREFIX

    why = why_no_mtp(target)
    require(not why, f"{target.name} has no MTP layer to draft with: {why}. Name another assistant, or auto.")
    spec = built_in_mtp(target.config.get_text_config())
    return PreparedDrafter("mtp", target, target, spec, choice, MTP_PREFIX).checked()
