"""How a kind of runner is made. `loading/` decides which backend is asked, and which one next if it refuses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Runner

if TYPE_CHECKING:
    from gaudi_spec.models.checkpoint import Checkpoint
    from gaudi_spec.models.trained.spec import DrafterSpec
    from gaudi_spec.models.trained.tensors import DrafterTensors
    from gaudi_spec.runners.trained import TrainedRunner


class Backend(ABC):
    """Each method raises `UnsupportedError` for a model that another backend may take, and `InputError` for options
    that this one cannot honour. `load` and `from_model` are called only once `check` has passed.
    """

    fastest_assistant = "none"  # an assistant's precision, unless --assistant_quantize says otherwise

    def assistant_precision(self, checkpoint: Checkpoint) -> str:
        """In place of `fastest_assistant`, for one whose weights have been fetched."""
        return self.fastest_assistant

    @abstractmethod
    def check(self, config: Any, options: LoadOptions, quantize: str) -> None:
        """Refuse what the config alone rules out, before any weights are fetched."""

    @abstractmethod
    def load(self, checkpoint: Checkpoint, options: LoadOptions, quantize: str, *, assistant: bool = False) -> Runner:
        """From a checkpoint whose weights have been fetched."""

    @abstractmethod
    def from_model(self, model: Any, options: LoadOptions, quantize: str, *, assistant: bool = False) -> Runner:
        """From a transformers model that the caller has loaded, and that is left as it is."""

    def check_drafter(self, spec: DrafterSpec, options: LoadOptions) -> None:
        """As `check`, for a trained drafter beside a target of this backend's."""
        raise UnsupportedError(f"The target's runner cannot run {spec.kind} drafters, which need its hidden states.")

    def load_drafter(
        self, target: Runner, spec: DrafterSpec, tensors: DrafterTensors, options: LoadOptions, quantize: str
    ) -> TrainedRunner:
        """For a runner that this backend has made, once `check_drafter` has passed."""
        raise NotImplementedError
