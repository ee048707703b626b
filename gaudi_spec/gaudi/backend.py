"""The torch runner on an HPU: the fastest path that passes the self-check."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, cast

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.gaudi import software
from gaudi_spec.gaudi.cheaper import cheapen, check_against
from gaudi_spec.gaudi.classes import convert_class, is_optimized, is_unpatched, optimized_class_serves, unpatched_class
from gaudi_spec.gaudi.compiling import CompiledLauncher
from gaudi_spec.gaudi.detect import check_mode
from gaudi_spec.gaudi.graph_runner import GraphDrafter, GraphRunner
from gaudi_spec.gaudi.launch import GraphLauncher, HpuLauncher
from gaudi_spec.gaudi.optimized_step import OptimizedStep
from gaudi_spec.gaudi.placing import adopt_device, open_device, place
from gaudi_spec.gaudi.quant_config import measuring
from gaudi_spec.gaudi.quantization import finish_measuring
from gaudi_spec.gaudi.runner import HpuRunner
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.checks import FailedCheck, find_problem, report
from gaudi_spec.runners.torch.backend import TorchBackend
from gaudi_spec.runners.torch.experts import fix_expert_shapes
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.step import Step
from gaudi_spec.runners.torch.trained.runner import TorchDrafter
from gaudi_spec.runners.torch.trained.step import DrafterStep
from gaudi_spec.runners.torch.weights import Group

log = logging.getLogger(__name__)


class GaudiBackend(TorchBackend):
    def load(
        self, checkpoint: Checkpoint, options: LoadOptions, quantize: str, *, assistant: bool = False
    ) -> TorchRunner:
        open_device(options)
        # Remote code is neither library's class, and the auto class finds it.
        optimized = optimized_class_serves(checkpoint.config) or _is_remote(checkpoint.config, options)
        read = partial(place, checkpoint, options, assistant=assistant, group=self.group)
        paths = _Paths(checkpoint.name, read(optimized=optimized), options, assistant, self.group)
        if measuring(options.gaudi) and not assistant:
            # The check's tokens would be measured too, so there is none, and no graph or page either.
            runner = paths.build(HpuLauncher, paths.model)
            runner.module.reads_pages = False
            runner.on_close = partial(finish_measuring, paths.model)
            return runner
        # A shard's layers are tied to their class's way of reducing, so a sharded model is read again.
        return paths.first_passing(partial(read, optimized=False) if self.group else None)

    def from_model(self, model: Any, options: LoadOptions, quantize: str, *, assistant: bool = False) -> TorchRunner:
        check_mode(options)
        adopt_device()
        return _Paths(type(model).__name__, model, options, assistant, self.group).first_passing(None)

    def drafter_runner(self, step: DrafterStep, options: LoadOptions) -> TorchDrafter:
        """It has no self-check, since no draft can change the answer. Its graphs prove themselves in warm-up."""
        fix_expert_shapes(step)
        if (launcher := _fastest_launcher(options)) is GraphLauncher:
            return GraphDrafter(step, cast(Step, step), options.gaudi, None, assistant=True)
        return TorchDrafter(step, step, partial(launcher, gaudi=options.gaudi))


def _fastest_launcher(options: LoadOptions) -> type[HpuLauncher]:
    if software.compiles(options):
        return CompiledLauncher
    return GraphLauncher if software.captures_graphs(options) else HpuLauncher


def _is_remote(config: Any, options: LoadOptions) -> bool:
    return options.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})


class _Paths:
    """The ways to run one model on the card."""

    def __init__(self, name: str, model: Any, options: LoadOptions, assistant: bool, group: Group | None) -> None:
        self.model = model
        self._name, self._options, self._assistant, self._group = name, options, assistant, group

    def first_passing(self, read_again: Callable[[], Any] | None) -> TorchRunner:
        for failures, launcher in enumerate(self._fastest_first(read_again)):
            if runner := self._attempt(launcher):
                if failures:
                    log.warning("%s passed the self-check as: %s. Please report this.", self._name, runner.description)
                return self._finish(runner)
        raise UnsupportedError(f"{self._name} failed the self-check on every path of the torch runner.")

    def _fastest_first(self, read_again: Callable[[], Any] | None) -> Iterator[type[HpuLauncher]]:
        """From optimum-habana's class to transformers' own, then from graphs to none. It changes `model` on the way."""
        fastest = _fastest_launcher(self._options)
        if is_optimized(self.model) and optimized_class_serves(self.model.config):
            yield fastest
        self._move_to_unpatched_class(read_again)
        if is_optimized(self.model) and not optimized_class_serves(self.model.config):
            raise UnsupportedError(f"optimum-habana's class for {self._name} cannot verify a window of drafts.")
        yield from dict.fromkeys([fastest, HpuLauncher])

    def build(self, launcher: type[HpuLauncher], model: Any) -> HpuRunner:
        gaudi = self._options.gaudi
        step = OptimizedStep(model, gaudi) if is_optimized(model) else Step(model)
        fix_expert_shapes(step)
        runner: HpuRunner
        if launcher is GraphLauncher:
            runner = GraphRunner(model, step, gaudi, self._group, assistant=self._assistant)
        else:
            make = partial(launcher, gaudi=gaudi, assistant=self._assistant)
            runner = HpuRunner(model, step, make, self._group, assistant=self._assistant)
        runner.description += f", {self._class_name()}"
        return runner

    def _attempt(self, launcher: type[HpuLauncher]) -> TorchRunner | None:
        """An assistant is tried in its cheaper form first. That form is blamed only if the usual one passes."""
        path = self._class_name() + {GraphLauncher: " with HPU graphs", CompiledLauncher: ", compiled"}.get(
            launcher, ""
        )
        log.info("Checking %s in %s.", self._name, path)
        runner, complaint = self._checked(launcher, cheaper=True) if self._assistant else (None, None)
        if runner:
            return runner
        runner, problem = self._checked(launcher, cheaper=False)
        if problem:
            report(FailedCheck(f"{self._name} in {path}", problem, "Moving to the next safer path."))
        elif complaint:
            report(FailedCheck(f"{self._name} with fused or FP8 products", complaint, "It drafts without them."))
        return runner

    def _checked(self, launcher: type[HpuLauncher], *, cheaper: bool) -> tuple[HpuRunner | None, str | None]:
        """The runner or its problem. Neither, if there is no cheaper form."""
        runner: HpuRunner | None = None

        def check() -> str | None:
            nonlocal runner
            model = cheapen(self.model, fp8=not self._options.assistant_quantize) if cheaper else self.model
            if model is None:
                return None
            runner = self.build(launcher, model)
            return (cheaper and check_against(self.model, runner)) or runner.check()

        if problem := find_problem(check, self._group):
            if runner:
                with suppress(Exception):
                    runner.release()
            # Its graphs sit in a reference cycle, and destroying one later would end whatever capture is under way.
            runner = None
            gc.collect()
        return runner, problem

    def _move_to_unpatched_class(self, read_again: Callable[[], Any] | None) -> None:
        if is_unpatched(self.model):
            return
        if read_again:
            self.model = None
            gc.collect()
            self.model = read_again()
        elif not self._group:
            attention = self._options.attn_implementation or "eager"
            self.model = convert_class(self.model, unpatched_class(self.model.config.model_type), attention)

    def _finish(self, runner: TorchRunner) -> TorchRunner:
        gaudi = self._options.gaudi
        if not self._assistant and not is_optimized(self.model):
            unused = [f"--{name}" for name in ("use_flash_attention", "attn_softmax_bf16") if getattr(gaudi, name)]
            if unused:
                log.warning("Not used, since %s runs in transformers' class: %s.", self._name, ", ".join(unused))
        elif not self._assistant and gaudi.use_flash_attention and self.model.config.model_type.startswith("gemma"):
            log.warning("--use_flash_attention is not used: optimum-habana's is wrong for gemma's scores.")
        return runner

    def _class_name(self) -> str:
        return "optimum-habana's class" if is_optimized(self.model) else "transformers' class"
