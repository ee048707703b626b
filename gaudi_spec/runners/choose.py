"""Picks the runner for a model, and says why.

Each runner's package offers `check`, which raises `UnsupportedError` before any weights are fetched, `load` and
`from_model`.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from gaudi_spec.errors import GaudiSpecError, UnsupportedError
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Runner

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
    refusals = []
    for name in candidates:
        package = import_module(f"gaudi_spec.runners.{name}")
        quantize = options.quantize
        if assistant:
            quantize = options.assistant_quantize or getattr(package, "FASTEST_ASSISTANT", "none")
        try:
            package.check(config, options, quantize)
        except UnsupportedError as error:
            refusals.append(f"not {name}: {str(error).rstrip('.')}")
        else:
            return Selection(name, "; ".join(refusals) or reason, quantize)
    message = f"No runner takes this {config.model_type} model: {'; '.join(refusals)}."
    if options.runner != "auto" and not assistant:
        raise GaudiSpecError(f"{message} Try --runner auto.")
    raise UnsupportedError(message)


def from_model(model: Any, options: LoadOptions, *, assistant: bool = False) -> Runner:
    """A runner over a transformers model that the caller has loaded."""
    selection = select(model.config, options, assistant=assistant)
    runner = selection.package.from_model(model, options, selection.quantize, assistant=assistant)
    announce("Assistant" if assistant else "Target", type(model).__name__, runner, selection)
    return runner


def announce(role: str, name: str, runner: Runner, selection: Selection) -> None:
    _log.info("%s %s: %s runner (%s), %s.", role, name, runner.name, runner.description, selection.reason)
