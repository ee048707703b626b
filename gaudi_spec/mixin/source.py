"""Where a model's `generate` gets its engine: one that is loaded, or one over weights that their owner may change."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from gaudi_spec.engine.engine import Engine
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError, UnsupportedError, require
from gaudi_spec.gaudi_options import STOCK_ONLY
from gaudi_spec.host import launch
from gaudi_spec.loading import choose
from gaudi_spec.loading.candidates import Demand
from gaudi_spec.mixin import changes, habana, trained
from gaudi_spec.mixin.call import GenerateCall
from gaudi_spec.mixin.config import UndraftableError
from gaudi_spec.mixin.parent import can_draft
from gaudi_spec.models.checkpoint import is_decoder_only
from gaudi_spec.models.wrappers import text_model
from gaudi_spec.options import LoadOptions
from gaudi_spec.parallel import backend as parallel
from gaudi_spec.parallel.engine import ShardedEngine
from gaudi_spec.runners.base import Runner
from gaudi_spec.runners.trained import TrainedRunner

log = logging.getLogger(__name__)
_LoadDrafter = Callable[[LoadOptions], Runner]


class Source:
    """Lends an engine that is loaded already, to one call at a time."""

    assistant: Any = None
    assistant_tokenizer: Any = None

    def __init__(self, engine: Engine | None, tokenizer: Any) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._said: set[str] = set()

    def acquire(
        self, model: Any, call: GenerateCall, assistant: Any, tokenizer: Any, assistant_tokenizer: Any
    ) -> Engine:
        """Wait for other threads' calls, and return the engine for this one."""
        if self._holder == threading.get_ident():
            raise UnsupportedError("a call made inside another on the same model")
        self._lock.acquire()
        self._holder = threading.get_ident()
        try:
            self.engine = self._engine_for(model, call, assistant, tokenizer, assistant_tokenizer)
            if unneeded := self._unneeded(model, call):
                names = ", ".join(unneeded)
                self._say(logging.INFO, f"Not needed, since the loop has its own cache, shapes and pacing: {names}.")
        except BaseException:
            self.release()
            raise
        return self.engine

    def release(self) -> None:
        self._holder = None
        self._lock.release()

    def prepare_parent(self, model: Any, reason: str, own_arguments: list[str], loses_drafts: bool) -> None:
        """Called before a call goes to the parent. Raises if the parent cannot take it either."""
        raise InputError(f"The assisted loop does not serve this ({reason}). Load the model with transformers for it.")

    def _engine_for(
        self, model: Any, call: GenerateCall, assistant: Any, tokenizer: Any, assistant_tokenizer: Any
    ) -> Engine:
        if assistant is not None or assistant_tokenizer is not None:
            raise InputError("This model drafts with its engine's assistant. Name the assistant in gaudi_spec.load.")
        assert self.engine is not None
        return self.engine

    def _unneeded(self, model: Any, call: GenerateCall) -> list[str]:
        return list(call.tuning)

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message)


@dataclass(frozen=True)
class _Built:
    """A runner, and what it was built from."""

    model: weakref.ref[Any]
    state: tuple[Any, ...]
    outcome: Runner | str  # or why there is none, since finding that out can take a self-check


class LoadedSource(Source):
    """Builds runners at the first call, and again when a model's weights, device or precision have changed."""

    def __init__(self, options: LoadOptions, tokenizer: Any, assistant: Any, assistant_tokenizer: Any) -> None:
        super().__init__(None, tokenizer)
        self.assistant, self.assistant_tokenizer = assistant, assistant_tokenizer
        self._options = options
        self._built: dict[str, _Built] = {}
        self._engines: dict[tuple[int, ...], Engine] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model builds its own runners.
        return type(self), (self._options, self.tokenizer, self.assistant, self.assistant_tokenizer)

    def prepare_parent(self, model: Any, reason: str, own_arguments: list[str], loses_drafts: bool) -> None:
        if own_arguments:
            names = ", ".join(own_arguments)
            raise InputError(f"{names}: only the assisted loop takes this, and it does not serve the call ({reason}).")
        if parallel.is_sharded(model):
            parallel.share_random_state(model.device.type)
        lost = [
            what for what, had in (("drafts", loses_drafts), ("quantization", self._options.quantize != "none")) if had
        ]
        without = f", without {' or '.join(lost)}" if lost else ""
        self._say(
            logging.WARNING if lost else logging.INFO, f"The model's own generate decodes this{without}: {reason}."
        )

    def _engine_for(
        self, model: Any, call: GenerateCall, assistant: Any, tokenizer: Any, assistant_tokenizer: Any
    ) -> Engine:
        if assistant is not None:
            require_assistant(assistant)
        wanted = trained.wanted_drafter(model, assistant, call.config)
        require(
            tokenizer is not None or assistant_tokenizer is None,
            "assistant_tokenizer needs the model's tokenizer beside it. Pass tokenizer= too.",
        )
        if model.device.type not in ("cpu", "hpu"):
            raise UnsupportedError(f"a model on the {model.device.type} device")
        if model.training and any(isinstance(part, torch.nn.Dropout) and part.p for part in model.modules()):
            raise UnsupportedError("a model with dropout in training mode; call model.eval()")
        if changes.has_routed_adapters(model):
            raise UndraftableError("adapters that depend on the row or the position")
        sharded = parallel.is_sharded(model)
        assisted = assistant is not None or wanted is not None
        needs_loop = call.needs_loop or sharded or call.settings.num_assistant_tokens is not None
        demand = Demand(call.settings, assisted, needs_loop=bool(needs_loop))
        if model.device.type == "hpu" and habana.is_patched() and demand.suits_optimum(self._options):
            raise UnsupportedError("nothing drafts")
        options = self._options_for(model, call)
        target = self._runner("target", model, options)
        drafter = None
        if assisted and (launch.is_leader() or not sharded):
            drafter = self._assistant(model, call, assistant, options, partial(wanted.load, target) if wanted else None)
        # Calls with and without the assistant often alternate, and each engine keeps the costs that it has measured.
        key = (id(drafter), id(tokenizer), id(assistant_tokenizer))
        if key not in self._engines:
            prompts = PromptEncoder(tokenizer, target.max_context, ())
            self._engines = {old: engine for old, engine in self._engines.items() if old[1:] == key[1:]}
            self._engines[key] = (ShardedEngine if sharded else Engine)(target, prompts, drafter, assistant_tokenizer)
        engine = self._engines[key]
        if changes.is_customized(model):
            engine.reset()  # a hook may have acted otherwise when the cached prefix was read
        return engine

    def _assistant(
        self, model: Any, call: GenerateCall, assistant: Any, options: LoadOptions, load: _LoadDrafter | None
    ) -> Runner | None:
        """`load` is for a trained drafter."""
        try:
            if load and assistant is None:
                return self._runner("mtp", model, options, load)
            require(not parallel.is_sharded(assistant), "The assistant runs on rank 0 alone. Do not shard it.")
            return self._runner("assistant", assistant, options, load)
        except UnsupportedError as error:
            plain_call = len(call.batch) == 1 and not call.needs_loop and options.quantize == "none"
            if plain_call and can_draft(model, assistant):
                raise UnsupportedError(f"an assistant that only it can run. {error}") from None
            self._say(logging.WARNING, f"Decoding without the assistant. {error}")
            return None

    def _runner(self, role: str, model: Any, options: LoadOptions, load: _LoadDrafter | None = None) -> Runner:
        options = replace(options, device=model.device.type)
        built = self._built.get(role)
        if built is None or built.model() is not model or built.state != (options, changes.state(model)):
            if built is not None:
                del built  # its memory is needed for the new one
                self._drop(role)
            outcome = _build(role, model, options, load)
            built = self._built[role] = _Built(weakref.ref(model), (options, changes.state(model)), outcome)
        if isinstance(built.outcome, str):
            raise UnsupportedError(built.outcome)
        return built.outcome

    def _drop(self, role: str) -> None:
        """A target takes its trained drafters with it."""
        self._engines, self.engine = {}, None
        tied = [other for other, built in self._built.items() if isinstance(built.outcome, TrainedRunner)]
        for dropped in [*tied, role] if role == "target" else [role]:
            if isinstance(outcome := self._built.pop(dropped).outcome, Runner):
                outcome.close()

    def _options_for(self, model: Any, call: GenerateCall) -> LoadOptions:
        tuning = {name: call.tuning[name] for name in self._honoured(model, call)}
        if "hpu_graphs" in tuning:
            tuning["use_hpu_graphs"] = tuning.pop("hpu_graphs")
        return replace(self._options, gaudi=replace(self._options.gaudi, **tuning))

    def _honoured(self, model: Any, call: GenerateCall) -> list[str]:
        """optimum-habana's arguments that the torch runner has too."""
        known = {"hpu_graphs", *vars(self._options.gaudi)} - set(STOCK_ONLY)
        return [name for name in call.tuning if name in known and model.device.type == "hpu"]

    def _unneeded(self, model: Any, call: GenerateCall) -> list[str]:
        return [name for name in call.tuning if name not in self._honoured(model, call)]


def require_assistant(assistant: Any) -> None:
    if not trained.is_drafter(assistant):
        require_causal(assistant, "assistant_model")


def require_causal(model: Any, argument: str) -> None:
    is_model = isinstance(model, torch.nn.Module) and hasattr(model, "generate")
    require(
        is_model and is_decoder_only(model.config),
        f"{argument} must be a causal language model from AutoModelForCausalLM, not {type(model).__name__}.",
    )


def _build(role: str, model: Any, options: LoadOptions, load: _LoadDrafter | None) -> Runner | str:
    try:
        return load(options) if load else _own_runner(role, model, options)
    except UnsupportedError as error:
        return str(error)


def _own_runner(role: str, model: Any, options: LoadOptions) -> Runner:
    sharded = parallel.is_sharded(model)
    # The answer takes a second model on the meta device, and matters only where another runner than torch may serve.
    modified = (
        options.device == "cpu" and options.runner != "torch" and not (sharded or changes.is_as_configured(model))
    )
    if not (sharded or changes.is_customized(model)):  # a hook may sit on the wrapper itself
        model = text_model(model)
    return choose.from_model(model, options, assistant=role == "assistant", sharded=sharded, modified=modified)
