"""The torch runner on an HPU: the fastest path that passes the self-check."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gaudi_spec.errors import GaudiSpecError, UnsupportedError, first_line
from gaudi_spec.gaudi.classes import convert_class, is_optimized, is_unpatched, optimized_class_serves, unpatched_class
from gaudi_spec.gaudi.detect import lazy_mode
from gaudi_spec.gaudi.graph_runner import GraphRunner
from gaudi_spec.gaudi.launch import CompiledLauncher, GraphLauncher, HpuLauncher
from gaudi_spec.gaudi.optimized_step import OptimizedStep
from gaudi_spec.gaudi.placing import open_device, place
from gaudi_spec.gaudi.quant_config import measuring
from gaudi_spec.gaudi.quantization import finish_measuring
from gaudi_spec.gaudi.sampler_check import sampler_is_sound
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.experts import fix_expert_shapes
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.self_check import self_check
from gaudi_spec.runners.torch.step import Step
from gaudi_spec.runners.torch.weights import Group

log = logging.getLogger(__name__)


def load(checkpoint: Checkpoint, options: LoadOptions, assistant: bool, group: Group | None) -> TorchRunner:
    open_device(options)
    # Remote code is neither library's class, and the auto class finds it.
    optimized = optimized_class_serves(checkpoint.config) or _is_remote(checkpoint.config, options)
    read = partial(place, checkpoint, options, assistant=assistant, group=group)
    fallbacks = _Fallbacks(checkpoint.name, options, assistant, group)
    fallbacks.model = read(optimized=optimized)
    if measuring(options.gaudi) and not assistant:
        # The check's random tokens would be measured too, so there is none, and no graph either.
        runner = fallbacks.build(HpuLauncher)
        runner.on_close = partial(finish_measuring, fallbacks.model)
        return runner
    # A shard's layers are tied to their class's way of reducing, so a sharded model is read again.
    return fallbacks.first_passing(partial(read, optimized=False) if group else None)


def from_model(model: Any, options: LoadOptions, assistant: bool, group: Group | None) -> TorchRunner:
    fallbacks = _Fallbacks(type(model).__name__, options, assistant, group)
    fallbacks.model = model
    return fallbacks.first_passing(None)


def _is_remote(config: Any, options: LoadOptions) -> bool:
    return options.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})


class _Fallbacks:
    """From optimum-habana's class to transformers' own, then from graphs to none."""

    model: Any

    def __init__(self, name: str, options: LoadOptions, assistant: bool, group: Group | None) -> None:
        self._name, self._options, self._assistant, self._group = name, options, assistant, group
        self._failures = 0

    def first_passing(self, read_again: Callable[[], Any] | None) -> TorchRunner:
        fastest = self._fastest_launcher()
        runner = None
        if is_optimized(self.model) and optimized_class_serves(self.model.config):
            runner = self._attempt(fastest)
            if runner:
                return self._finish(runner)
        self._move_to_unpatched_class(read_again)
        if is_optimized(self.model) and not optimized_class_serves(self.model.config):
            raise UnsupportedError(f"optimum-habana's class for {self._name} cannot verify a window of drafts.")
        for launcher in dict.fromkeys([fastest, HpuLauncher]):
            if runner := self._attempt(launcher):
                return self._finish(runner)
        raise UnsupportedError(f"{self._name} failed the self-check on every path of the torch runner.")

    def build(self, launcher: type[HpuLauncher]) -> TorchRunner:
        gaudi = self._options.gaudi
        step = OptimizedStep(self.model, gaudi) if is_optimized(self.model) else Step(self.model)
        fix_expert_shapes(step)
        runner = (
            GraphRunner(self.model, step, gaudi, self._group, assistant=self._assistant)
            if launcher is GraphLauncher
            else TorchRunner(self.model, step, partial(launcher, gaudi=gaudi), assistant=self._assistant)
        )
        runner.description += f", {self._class_name()}"
        return runner

    def _fastest_launcher(self) -> type[HpuLauncher]:
        if self._options.torch_compile:
            return CompiledLauncher
        if self._options.gaudi.use_hpu_graphs and not lazy_mode():
            raise GaudiSpecError("HPU graphs need lazy mode. Set PT_HPU_LAZY_MODE=1 before torch is imported.")
        return GraphLauncher if self._options.gaudi.use_hpu_graphs else HpuLauncher

    def _attempt(self, launcher: type[HpuLauncher]) -> TorchRunner | None:
        path = self._class_name() + {GraphLauncher: " with HPU graphs", CompiledLauncher: ", compiled"}.get(
            launcher, ""
        )
        log.info("Checking %s in %s.", self._name, path)
        runner = raised = None
        try:
            runner = self.build(launcher)
            runner.verdict = self_check(runner)
            problem = None if runner.verdict.passed else f"{runner.verdict}."
        except UnsupportedError as error:
            problem = raised = f"{error}."
        except GaudiSpecError:
            raise
        except Exception as error:  # the bridge, the compiler and the model's code each raise their own kinds
            log.debug("The self-check raised:", exc_info=True)
            problem = raised = f"{type(error).__name__}: {first_line(error)}"
        if self._agree(problem is None, raised):
            return runner
        if runner:
            with suppress(Exception):
                runner.release()
        # Its graphs sit in a reference cycle, and destroying one later would end whatever capture is under way.
        del runner
        gc.collect()
        self._failures += 1
        log.warning(
            "SELF-CHECK FAILED for %s in %s: %s Moving to the next safer path.",
            self._name,
            path,
            problem or "it failed on another rank.",
        )
        return None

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
        if self._failures:
            log.warning("%s passed the self-check as: %s. Please report this.", self._name, runner.description)
        if not self._assistant and not is_optimized(self.model):
            unused = [f"--{name}" for name in ("use_flash_attention", "attn_softmax_bf16") if getattr(gaudi, name)]
            if unused:
                log.warning("Not used, since %s runs in transformers' class: %s.", self._name, ", ".join(unused))
        elif not self._assistant and gaudi.use_flash_attention and self.model.config.model_type.startswith("gemma"):
            log.warning("--use_flash_attention is not used: optimum-habana's is wrong for gemma's scores.")
        if not self._agree(sampler_is_sound()):
            log.warning("SELF-CHECK FAILED for sampling on the Gaudi. Logits go to the host instead, which is slower.")
            runner.traits = replace(runner.traits, device_logits=False)
        return runner

    def _agree(self, ok: bool, error: str | None = None) -> bool:
        return self._group.agree(ok, error) if self._group else ok

    def _class_name(self) -> str:
        return "optimum-habana's class" if is_optimized(self.model) else "transformers' class"
