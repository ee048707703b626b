"""From a checkpoint or a loaded model to a torch runner on a CPU, checked unless its family is tested."""

from __future__ import annotations

from typing import Any

from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.models.trained.spec import DrafterSpec
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.backend import Backend
from gaudi_spec.runners.base import Runner
from gaudi_spec.runners.checks import find_problem
from gaudi_spec.runners.torch import support
from gaudi_spec.runners.torch.launch import CompilingLauncher, Launcher
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.self_check import self_check
from gaudi_spec.runners.torch.step import Step
from gaudi_spec.runners.torch.trained.runner import TorchDrafter, attach
from gaudi_spec.runners.torch.trained.step import DrafterStep
from gaudi_spec.runners.torch.weights import Group, read_model, use_threads


class TorchBackend(Backend):
    """With a `group`, the runner is this rank's shard."""

    def __init__(self, group: Group | None = None) -> None:
        self.group = group

    def check(self, config: Any, options: LoadOptions, quantize: str) -> None:
        support.check(config, options, quantize)

    def load(
        self, checkpoint: Checkpoint, options: LoadOptions, quantize: str, *, assistant: bool = False
    ) -> TorchRunner:
        use_threads(options)
        model = read_model(checkpoint, options, group=self.group)
        return self._checked_runner(model, options, assistant)

    def from_model(self, model: Any, options: LoadOptions, quantize: str, *, assistant: bool = False) -> TorchRunner:
        """The runner shares the model's weights."""
        require(model.device.type == "cpu", f"The model is on {model.device.type}. Move it to cpu or hpu.")
        if options.threads:
            use_threads(options)
        return self._checked_runner(model, options, assistant)

    def check_drafter(self, spec: DrafterSpec, options: LoadOptions) -> None:
        if options.assistant_quantize not in (None, "none"):
            raise UnsupportedError(
                f"It runs on the target's torch runner, which has no {options.assistant_quantize} weights. "
                "Leave the assistant_quantize option out."
            )

    def load_drafter(
        self, target: Runner, spec: DrafterSpec, tensors: DrafterTensors, options: LoadOptions, quantize: str
    ) -> TorchDrafter:
        assert isinstance(target, TorchRunner)
        return self.drafter_runner(attach(target, spec, tensors), options).beside(target, target)

    def drafter_runner(self, step: DrafterStep, options: LoadOptions) -> TorchDrafter:
        return TorchDrafter(step, step, CompilingLauncher if options.torch_compile else Launcher)

    def _checked_runner(self, model: Any, options: LoadOptions, assistant: bool) -> TorchRunner:
        family = model.config.model_type
        trusted = family in support.TESTED_FAMILIES and type(model).__module__.startswith("transformers.")
        runner: TorchRunner

        def check() -> str | None:
            nonlocal runner
            runner = TorchRunner(model, Step(model), assistant=assistant)
            return None if trusted or (verdict := self_check(runner)).passed else f"its {verdict}."

        if problem := find_problem(check, self.group):
            raise UnsupportedError(f"{family} does not run over a cache that can be rolled back: {problem}")
        if options.torch_compile:
            return TorchRunner(model, runner.module, CompilingLauncher, assistant=assistant)
        return runner
