"""Tries a model's candidates in turn: first by its config alone, and later with its weights."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from gaudi_spec.errors import GaudiSpecError, InputError, UnsupportedError
from gaudi_spec.host.memory import physical_cores
from gaudi_spec.loading.backends import find_backend
from gaudi_spec.loading.candidates import Candidate, for_model
from gaudi_spec.models.config import quantization_method
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.backend import Backend
from gaudi_spec.runners.base import Runner

if TYPE_CHECKING:
    from gaudi_spec.models.checkpoint import Checkpoint

_log = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class RunnerChoice:
    """The candidates that have not refused a model, and why the others did. The first one is chosen."""

    candidates: Sequence[Candidate]
    config: Any
    options: LoadOptions
    assistant: bool = False
    refusals: tuple[tuple[str, str], ...] = ()  # the runner, and its reason

    @property
    def runner(self) -> str:
        return self.candidates[0].runner

    @property
    def reason(self) -> str:
        return "; ".join(f"not {name} ({why})" for name, why in self.refusals) or self.candidates[0].reason

    def first(self, attempt: Callable[[RunnerChoice], Result]) -> Result:
        """What `attempt` makes of the first candidate that passes its check and does not refuse."""
        choice = self
        while choice.candidates:
            candidate, *rest = choice.candidates
            try:
                if not candidate.library:  # which takes whatever transformers does
                    choice._backend.check(self.config, self.options, choice._quantize)
                return attempt(choice)
            except UnsupportedError as error:
                refusal = candidate.runner, str(error).rstrip(".")
                choice = replace(choice, candidates=rest, refusals=(*choice.refusals, refusal))
            except InputError as error:  # the options may suit only a runner that refused
                raise InputError(choice._after_refusals(error)) from None
            except GaudiSpecError as error:
                if choice.refusals and quantization_method(self.config):  # transformers only asks for a package
                    raise GaudiSpecError(choice._after_refusals(error)) from error
                raise
        message = f"No runner takes this {self.config.model_type} model: {choice.reason}. {candidate.way_out}"
        raise UnsupportedError(message.rstrip())

    def checked(self) -> RunnerChoice:
        return self.first(lambda choice: choice)

    def load(self, checkpoint: Checkpoint) -> Runner:
        """On the chosen runner."""
        if checkpoint.adapter and self.runner in ("native", "openvino"):  # these read the files, which lack the adapter
            from gaudi_spec.runners.torch.weights import read_model

            return self.wrap(read_model(checkpoint, self.options), checkpoint.name)
        backend, left_open = self._backend, self.assistant and not self.options.assistant_quantize
        quantize = backend.assistant_precision(checkpoint) if left_open else self._quantize
        runner = backend.load(checkpoint, self.options, quantize, assistant=self.assistant)
        return self._announce(runner, checkpoint.name)

    def wrap(self, model: Any, name: str) -> Runner:
        """Likewise, for a model in memory."""
        runner = self._backend.from_model(model, self.options, self._quantize, assistant=self.assistant)
        return self._announce(runner, name)

    def drafter_backend(self, target: Runner | None = None) -> Backend:
        """Where a trained drafter of this model goes: to the chosen runner, or to the one that has loaded it."""
        name = target.name if target else self.runner
        return find_backend(name, self.options.device, sharded=self.candidates[0].sharded)

    @property
    def _backend(self) -> Backend:
        return find_backend(self.runner, self.options.device, sharded=self.candidates[0].sharded)

    @property
    def _quantize(self) -> str:
        if self.assistant:
            return self.options.assistant_quantize or self._backend.fastest_assistant
        return self.options.quantize

    def _after_refusals(self, error: Exception) -> str:
        return ". ".join([*(why for _, why in self.refusals), str(error)])

    def _announce(self, runner: Runner, name: str) -> Runner:
        role = "Assistant" if self.assistant else "Target"
        _log.info("%s %s: %s runner (%s), %s.", role, name, runner.name, runner.description, self.reason)
        return runner


def warn_of_threads(options: LoadOptions) -> None:
    cores = physical_cores()
    if options.threads and options.threads > cores:
        _log.warning(
            "%d threads were asked for, but this process has %d cores. Threads that share a core wait for each other, "
            "which can be several times slower. Leave the threads option out.",
            options.threads,
            cores,
        )


def from_model(
    model: Any, options: LoadOptions, *, assistant: bool = False, sharded: bool = False, modified: bool = False
) -> Runner:
    """A runner over a model that the caller has loaded. `UnsupportedError` leaves it to the model's own `generate`."""
    options = replace(options, device=model.device.type)
    if not assistant:
        warn_of_threads(options)
    candidates = for_model(options, assistant=assistant, sharded=sharded, modified=modified)
    try:
        choice = RunnerChoice(candidates, model.config, options, assistant).checked()
    except UnsupportedError as error:
        if options.runner == "auto" or assistant:
            raise
        raise GaudiSpecError(str(error)) from None  # the runner that was asked for can never serve
    return choice.first(lambda chosen: chosen.wrap(model, type(model).__name__))
