"""From a checkpoint or a loaded model to the general runner."""

from __future__ import annotations

from typing import Any

from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.models.config import caps_attention
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.backend import Backend
from gaudi_spec.runners.general.runner import GeneralRunner
from gaudi_spec.runners.torch.weights import read_model, use_threads


class GeneralBackend(Backend):
    """With `plain`, it is what `--runner stock` means on a CPU: transformers' own steps, and no drafts."""

    def __init__(self, *, plain: bool = False) -> None:
        self._name = "stock" if plain else "general"

    def check(self, config: Any, options: LoadOptions, quantize: str) -> None:
        require(
            quantize == "none", f"The {self._name} runner has no {quantize} weights. Leave the quantize option out."
        )
        require(not options.torch_compile, f"The {self._name} runner does not compile. Drop --torch_compile.")

    def load(
        self, checkpoint: Checkpoint, options: LoadOptions, quantize: str, *, assistant: bool = False
    ) -> GeneralRunner:
        return self.from_model(read_own_class(checkpoint, options), options, quantize, assistant=assistant)

    def from_model(self, model: Any, options: LoadOptions, quantize: str, *, assistant: bool = False) -> GeneralRunner:
        """The runner shares the model's weights."""
        if options.threads:
            use_threads(options)
        runner = GeneralRunner(model, drafts=self._name == "general")
        runner.name = self._name
        if assistant and runner.why_no_drafts:
            raise UnsupportedError(f"it cannot take drafts back: {runner.why_no_drafts}")
        return runner


def read_own_class(checkpoint: Checkpoint, options: LoadOptions) -> Any:
    """The model as transformers runs it on a CPU."""
    use_threads(options)
    eager = caps_attention(checkpoint.config.get_text_config()) and not options.attn_implementation
    return read_model(checkpoint, options, attn_implementation="eager" if eager else options.attn_implementation)
