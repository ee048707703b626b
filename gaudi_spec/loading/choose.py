"""Picks the runner for a model, and says why.

Each runner's package offers `check`, which raises `UnsupportedError` before any weights are fetched, `load` and
`from_model`.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gaudi_spec.errors import GaudiSpecError, InputError, UnsupportedError
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Runner

if TYPE_CHECKING:
    from gaudi_spec.models.checkpoint import Checkpoint

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    runner: str
    reason: str
    quantize: str = "none"

    @property
    def package(self) -> Any:
        return import_module(f"gaudi_spec.runners.{self.runner}")


def select(config: Any, options: LoadOptions, *, assistant: bool = False) -> Selection:
    """The first runner that takes the model. `options.device` is resolved already."""
    candidates = ["torch"] if options.device == "hpu" else ["native", "torch"]
    reason = "the fastest on this device"
    if options.runner != "auto":
        # --runner binds the target. An assistant cannot change the answer, so it may go elsewhere.
        others = [name for name in candidates if assistant and name != options.runner]
        candidates, reason = [options.runner, *others], "as asked"
    if assistant and options.runner == "openvino" and (options.openvino_device or "CPU").upper() == "CPU":
        candidates, reason = ["native", "openvino", "torch"], "the fastest on this device"
    refusals: dict[str, str] = {}
    for name in candidates:
        package = import_module(f"gaudi_spec.runners.{name}")
        quantize = options.quantize
        if assistant:
            quantize = options.assistant_quantize or getattr(package, "FASTEST_ASSISTANT", "none")
        try:
            package.check(config, options, quantize)
        except UnsupportedError as error:
            refusals[name] = str(error).rstrip(".")
        except InputError as error:  # the options suit only a runner that refused
            raise InputError(". ".join([*refusals.values(), str(error)])) from None
        else:
            return Selection(name, _listed(refusals) or reason, quantize)
    message = f"No runner takes this {config.model_type} model: {_listed(refusals)}."
    if options.runner != "auto" and not assistant:
        raise GaudiSpecError(f"{message} Try --runner auto.")
    raise UnsupportedError(message)


def _listed(refusals: dict[str, str]) -> str:
    return "; ".join(f"not {name} ({why})" for name, why in refusals.items())


def select_for_export(checkpoint: Checkpoint, options: LoadOptions, quantize: str) -> Selection:
    """An exported model has one runner, and nothing to fall back on."""
    selection = Selection(str(checkpoint.exported_for), "as it was exported for it", quantize)
    try:
        selection.package.check(checkpoint.config, options, quantize)
    except UnsupportedError as error:
        raise InputError(f"{checkpoint.name} cannot be used: {error}. Give the model that was exported.") from None
    return selection


def load(checkpoint: Checkpoint, options: LoadOptions, selection: Selection, *, assistant: bool = False) -> Runner:
    try:
        if selection.runner != "torch" and options.peft_model:
            from gaudi_spec.runners.torch.weights import read_model

            runner = selection.package.from_model(
                read_model(checkpoint, options), options, selection.quantize, assistant=assistant
            )
        else:
            runner = selection.package.load(checkpoint, options, selection.quantize, assistant=assistant)
    except UnsupportedError as error:
        return load(checkpoint, options, _fall_back(error, selection, options, assistant), assistant=assistant)
    announce(checkpoint.name, runner, selection, assistant)
    return runner


def from_model(model: Any, options: LoadOptions, *, assistant: bool = False) -> Runner:
    """A runner over a transformers model that the caller has loaded."""
    selection = select(model.config, options, assistant=assistant)
    try:
        runner = selection.package.from_model(model, options, selection.quantize, assistant=assistant)
    except UnsupportedError as error:
        selection = _fall_back(error, selection, options, assistant)
        runner = selection.package.from_model(model, options, selection.quantize, assistant=assistant)
    announce(type(model).__name__, runner, selection, assistant)
    return runner


def _fall_back(error: UnsupportedError, failed: Selection, options: LoadOptions, assistant: bool) -> Selection:
    """The torch runner, if only the tensors have shown that the native one cannot serve, and nobody asked for it."""
    if failed.runner != "native" or not (assistant or (options.runner, options.quantize) == ("auto", "none")):
        raise error
    return Selection("torch", f"not native ({error})")


def announce(name: str, runner: Runner, selection: Selection, assistant: bool) -> None:
    role = "Assistant" if assistant else "Target"
    _log.info("%s %s: %s runner (%s), %s.", role, name, runner.name, runner.description, selection.reason)
