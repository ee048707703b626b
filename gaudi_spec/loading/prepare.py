"""From model names to an engine, in two stages, so that all is checked before any weights are loaded.

torch is imported only inside the functions: Gaudi's environment variables must be set before it.
"""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError, require
from gaudi_spec.gaudi.detect import prepare_environment
from gaudi_spec.gaudi.recipes import keep_recipes
from gaudi_spec.host import launch
from gaudi_spec.host.memory import importing
from gaudi_spec.loading import candidates
from gaudi_spec.loading.assistants import AnyAssistant, assistant_for
from gaudi_spec.loading.candidates import Demand
from gaudi_spec.loading.choose import RunnerChoice, warn_of_threads
from gaudi_spec.options import LoadOptions, read_options
from gaudi_spec.parallel.config import read_sharding

if TYPE_CHECKING:
    from gaudi_spec.engine.base import BaseEngine
    from gaudi_spec.engine.engine import Engine
    from gaudi_spec.models.checkpoint import Checkpoint
    from gaudi_spec.parallel.engine import ShardedEngine

_log = logging.getLogger(__name__)

_ANYTHING = Demand()


def load(model: str | os.PathLike[str], assistant: str | os.PathLike[str] | None = None, **options: Any) -> Engine:
    """Load a target and, if given, its assistant, by Hub name, folder or GGUF file.

    The assistant "self" is a low-bit copy of the target, "mtp" is the target's own drafting layer, and "auto" is
    that, a known drafter or sibling, or else lookup. `options` are named after the command line's flags:
    `device`, `runner`, `quantize`, `assistant_quantize`, `bf16`, `threads`, `max_context`, `token`, `peft_model`,
    `trust_remote_code`, `trust_remote_code_tokenizer`, `attn_implementation`, `torch_compile`, `openvino_device`,
    `deepspeed_config`, `parse_special_tokens` and `chat_template`. `revision` is the target's, and `gaudi` takes a
    `GaudiOptions`.
    """
    prepared = prepare(_name(model), None if assistant is None else _name(assistant), read_options(options))
    return cast("Engine", prepared.load())  # the stock engine has all of its public methods


def _name(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        remedy = " For a model that is loaded already, use gaudi_spec.adapt." if hasattr(model, "generate") else ""
        raise InputError(f"load takes a Hub name or a folder, not {type(model).__name__}.{remedy}")
    return os.fspath(model)


@importing()
def prepare(model: str, assistant: str | None, options: LoadOptions, demand: Demand = _ANYTHING) -> Prepared:
    """Read configs and tokenizers, and choose the runners."""
    demand = replace(demand, assisted=assistant is not None)
    options = replace(options, device=prepare_environment(options))
    options = replace(options, bf16=read_sharding(options, launch.world_size()).bf16)
    keep_recipes(options, model, assistant)

    from gaudi_spec.loading.target import open_target, prompt_encoder

    warn_of_threads(options)
    target = open_target(model, options)
    if not target.exported_for:
        options = replace(options, peft_model=target.adapter.name if target.adapter else None)
    prompts = prompt_encoder(target, options)
    listed = candidates.for_target(target, options, demand)
    choice = RunnerChoice(listed, target.config, options).checked()
    why = demand.why_no_assistant(options, choice.runner)
    helper = None if assistant is None or why else assistant_for(choice, assistant, target)
    # The user's own flags need no warning, and nor does "auto", which is a chat's default.
    if why and assistant not in (None, "auto") and not demand.why_no_drafts(options):
        _log.warning("The assistant is not used: %s.", why)
    if launch.world_size() > 1:
        from gaudi_spec.parallel.group import join

        join(options.device)  # now, since joining has a time-out and rank 0 may have much to read before `load`
    return Prepared(target, choice, prompts, options, helper, demand)


@dataclass(frozen=True)
class Prepared:
    """All but the weights."""

    target: Checkpoint
    choice: RunnerChoice
    prompts: PromptEncoder
    options: LoadOptions
    assistant: AnyAssistant | None
    demand: Demand

    @property
    def runner(self) -> str:
        """The one that `load` tries first."""
        return self.choice.runner

    @property
    def why_no_drafts(self) -> str | None:
        return self.demand.why_no_drafts(self.options, self.runner)

    def looks_up(self, runner: str) -> bool:
        """For requests that leave it open, on the runner that has taken the target."""
        return self.demand.looks_up(self.options, runner)

    def load(self) -> BaseEngine:
        from gaudi_spec.models.checkpoint import fetch_weights

        if launch.world_size() > 1:
            return self._load_sharded()
        target = fetch_weights(self.target, self.options)
        helper = self.assistant.fetch() if self.assistant else None
        return self.choice.first(lambda chosen: self._engine(chosen, target, helper))

    def load_follower(self) -> ShardedEngine:
        """On the other ranks of a launcher, which go on to `follow`."""
        return cast("ShardedEngine", self.load())

    def _engine(self, chosen: RunnerChoice, target: Checkpoint, helper: AnyAssistant | None) -> BaseEngine:
        from gaudi_spec.engine.engine import Engine
        from gaudi_spec.loading.starting_table import give_starting_table

        if not chosen.candidates[0].library:
            runner = chosen.load(target)
            if why := getattr(runner, "why_no_drafts", None):
                way_out = self.demand.without_drafts
                require(way_out is None, f"{target.name} gets no drafts: {why} {way_out}")
                level = logging.WARNING if helper else logging.INFO
                _log.log(level, "%s is decoded without drafts: %s", target.name, why)
            drafter = helper.load(runner) if helper and runner.traits.drafts else None
            lookup = self.looks_up(runner.name)
            engine = Engine(runner, self.prompts, drafter, helper and helper.tokenizer, lookup=lookup)
            give_starting_table(engine, target, make=lookup)
            return engine
        from gaudi_spec.loading import stock

        level = logging.WARNING if chosen.refusals else logging.INFO
        _log.log(level, "Target %s: stock runner, which decodes without drafts, %s.", target.name, chosen.reason)
        return stock.load(target, self.options, self.prompts)

    def _load_sharded(self) -> ShardedEngine:
        """Rank 0 alone has the assistant."""
        from gaudi_spec.loading.starting_table import give_starting_table
        from gaudi_spec.models.checkpoint import fetch_weights
        from gaudi_spec.parallel.engine import ShardedEngine
        from gaudi_spec.parallel.group import join

        group = join(self.options.device)
        target = group.in_turn(lambda: fetch_weights(self.target, self.options))
        helper = group.jointly(lambda: self.assistant.fetch() if self.assistant else None)
        runner = self.choice.first(lambda chosen: chosen.load(target))
        drafter = group.jointly(lambda: helper.load(runner) if helper else None)
        lookup = self.looks_up(runner.name)
        engine = ShardedEngine(runner, self.prompts, drafter, helper and helper.tokenizer, lookup=lookup)
        engine.together(lambda: give_starting_table(engine, target, make=lookup))
        return engine
