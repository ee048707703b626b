"""The torch runner on a CPU, in a process where optimum-habana has replaced transformers' classes."""

from __future__ import annotations

from typing import Any

from gaudi_spec.gaudi.classes import convert_class, is_unpatched, unpatched_class
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.backend import TorchBackend
from gaudi_spec.runners.torch.runner import TorchRunner


class UnpatchingBackend(TorchBackend):
    """optimum-habana's classes and patches are for an HPU, so the weights move into transformers' own class."""

    def _checked_runner(self, model: Any, options: LoadOptions, assistant: bool) -> TorchRunner:
        if not is_unpatched(model):
            attention = options.attn_implementation or "eager"
            model = convert_class(model, unpatched_class(model.config.model_type), attention)
        return super()._checked_runner(model, options, assistant)
