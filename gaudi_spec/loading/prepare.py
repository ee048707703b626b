"""From model names to an engine, in two stages, so that all is checked before any weights are loaded.

torch is imported only inside the functions: Gaudi's environment variables must be set before it.
"""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import GaudiSpecError, InputError, UnsupportedError, require
from gaudi_spec.gaudi.detect import prepare_environment
from gaudi_spec.gaudi.quant_config import measuring
from gaudi_spec.host import launch
from gaudi_spec.host.memory import importing
from gaudi_spec.loading import candidates
from gaudi_spec.loading.backends import find_backend
from gaudi_spec.loading.choose import Choice, warn_of_threads
from gaudi_spec.models.config import max_context
from gaudi_spec.options import LoadOptions, read_options
from gaudi_spec.parallel.config import read_sharding

if TYPE_CHECKING:
    from gaudi_spec.engine.base import BaseEngine
    from gaudi_spec.engine.engine import Engine
    from gaudi_spec.models.checkpoint import Checkpoint
    from gaudi_spec.parallel.engine import ShardedEngine
    from gaudi_spec.runners.base import Runner

_log = logging.getLogger(__name__)


def load(model: str | os.PathLike[str], assistant: str | os.PathLike[str] | None = None, **options: Any) -> Engine:
    """Load a target and, if given, its assistant, by Hub name or folder.

    The assistant "self" is a low-bit copy of the target. `options` are named after the command line's flags:
    `device`, `runner`, `quantize`, `assistant_quantize`, `bf16`, `threads`, `max_context`, `token`, `peft_model`,
    `trust_remote_code`, `trust_remote_code_tokenizer`, `attn_implementation`, `torch_compile`, `openvino_device` and
    `deepspeed_config`. `revision` is the target's, and `gaudi` takes a `GaudiOptions`.
    """
    prepared = prepare(_name(model), None if assistant is None else _name(assistant), read_options(options))
    return cast("Engine", prepared.load())  # the stock engine has all of its public methods


def _name(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        remedy = " For a model that is loaded already, use gaudi_spec.adapt." if hasattr(model, "generate") else ""
        raise InputError(f"load takes a Hub name or a folder, not {type(model).__name__}.{remedy}")
    return os.fspath(model)


@importing()
def prepare(model: str, assistant: str | None, options: LoadOptions, *, drafts: bool = True) -> Prepared:
    """Read configs and tokenizers, and choose the runners. `drafts` is False if the job will never draft."""
    options = replace(options, device=prepare_environment(options))
    options = replace(options, bf16=read_sharding(options, launch.world_size()).bf16)

    warn_of_threads(options)
    target = _open_target(model, options)
    if target.adapter:
        options = replace(options, peft_model=target.adapter.name)
    prompts = _prompt_encoder(target, options)
    listed = candidates.for_target(target, options, drafts=drafts)
    choice = Choice(listed, target.config, options).checked()
    helper = None if assistant is None else _assistant_for(choice, assistant, target)
    if launch.world_size() > 1:
        from gaudi_spec.parallel.group import join

        join(options.device)  # now, since joining has a time-out and rank 0 may have much to read before `load`
    return Prepared(target, choice, prompts, options, helper)


@dataclass(frozen=True)
class PreparedAssistant:
    checkpoint: Checkpoint
    choice: Choice
    tokenizer: Any  # None if it is the target's

    def fetch(self) -> PreparedAssistant:
        from gaudi_spec.models.checkpoint import fetch_weights

        return replace(self, checkpoint=fetch_weights(self.checkpoint, self.choice.options))

    def load(self) -> Runner | None:
        try:
            return self.choice.first(lambda chosen: chosen.load(self.checkpoint))
        except UnsupportedError as error:
            _log.warning("The assistant is not used: %s", error)
            return None


@dataclass(frozen=True)
class Prepared:
    """All but the weights."""

    target: Checkpoint
    choice: Choice
    prompts: PromptEncoder
    options: LoadOptions
    assistant: PreparedAssistant | None

    @property
    def runner(self) -> str:
        """The one that `load` tries first."""
        return self.choice.runner

    def drafting(self, way_out: str) -> Prepared:
        """For a job that cannot do without drafts: the stock engine is refused now, and is no fall-back later."""
        require(self.runner != "stock", f"Only the stock runner is left, {self.choice.reason}. {way_out}")
        others = [one for one in self.choice.candidates if one.runner != "stock"]
        others[-1] = replace(others[-1], way_out=others[-1].way_out or way_out)
        return replace(self, choice=replace(self.choice, candidates=others))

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

    def _engine(self, chosen: Choice, target: Checkpoint, helper: PreparedAssistant | None) -> BaseEngine:
        from gaudi_spec.engine.engine import Engine

        if chosen.runner != "stock":
            runner = chosen.load(target)
            return Engine(runner, self.prompts, helper.load() if helper else None, helper and helper.tokenizer)
        from gaudi_spec.loading import stock

        level = logging.WARNING if chosen.refusals else logging.INFO
        _log.log(level, "Target %s: stock runner, which decodes without drafts, %s.", target.name, chosen.reason)
        return stock.load(target, self.options, self.prompts)

    def _load_sharded(self) -> ShardedEngine:
        """Rank 0 alone has the assistant."""
        from gaudi_spec.models.checkpoint import fetch_weights
        from gaudi_spec.parallel.engine import ShardedEngine
        from gaudi_spec.parallel.group import join

        group = join(self.options.device)
        target = group.in_turn(lambda: fetch_weights(self.target, self.options))
        helper = group.jointly(lambda: self.assistant.fetch() if self.assistant else None)
        runner = self.choice.first(lambda chosen: chosen.load(target))
        drafter = group.jointly(lambda: helper.load() if helper else None)
        return ShardedEngine(runner, self.prompts, drafter, helper and helper.tokenizer)


def _assistant_for(choice: Choice, name: str, target: Checkpoint) -> PreparedAssistant | None:
    options = choice.options
    _check_ranks_assistant(name)  # on every rank, so that none waits for rank 0
    require(options.runner != "stock", "--runner stock decodes without drafts. Drop it, or --assistant_model.")
    if measuring(options.gaudi):
        _log.warning("The assistant is not used: FP8 measurements are taken with plain decoding.")
    elif choice.runner == "stock":
        _log.warning("The assistant is not used: the stock runner decodes without drafts.")
    elif launch.is_leader():
        return prepare_assistant(name, target, options)
    return None


def _check_ranks_assistant(name: str | None) -> None:
    require(
        name != "self" or launch.world_size() == 1,
        "The assistant 'self' would be a whole copy of the target on rank 0. Name a small one.",
    )


def prepare_assistant(name: str, target: Checkpoint, options: LoadOptions) -> PreparedAssistant:
    from gaudi_spec.models.checkpoint import load_tokenizer, open_checkpoint, share_a_tokenizer

    _check_ranks_assistant(name)
    if name == "self":
        require(
            options.assistant_quantize or _takes_native(target, options),
            "The assistant 'self' needs the native CPU runner, which cannot serve here. Name a small model.",
        )
        checkpoint, tokenizer = target, None
        options = replace(options, assistant_quantize=options.assistant_quantize or "int4")
    else:
        checkpoint = open_checkpoint(name, options)
        tokenizer = None if share_a_tokenizer(checkpoint, target) else load_tokenizer(checkpoint, options)
        options = replace(options, peft_model=None)
    choice = Choice(
        candidates.for_assistant(options, checkpoint.exported_for), checkpoint.config, options, assistant=True
    )
    try:
        return PreparedAssistant(checkpoint, choice.checked(), tokenizer)
    except UnsupportedError as error:
        raise UnsupportedError(f"{name} cannot be the assistant. {error} Choose another, or none.") from None


def _takes_native(target: Checkpoint, options: LoadOptions) -> bool:
    try:
        find_backend("native", options.device).check(target.config, options, options.quantize)
    except GaudiSpecError:
        return False
    return True


def _open_target(name: str, options: LoadOptions) -> Checkpoint:
    from gaudi_spec.models.adapter import open_adapter
    from gaudi_spec.models.checkpoint import open_checkpoint

    target = open_checkpoint(name, options, revision=options.revision)
    if options.peft_model and not target.exported_for:
        require(not target.adapter, f"{name} is an adapter already. Give the model itself, or drop --peft_model.")
        return replace(target, adapter=open_adapter(options.peft_model, options.token))
    if target.has_stray_adapter and not target.adapter:
        _log.warning(
            "%s holds an adapter beside its weights, which are taken to include it. If they do not, "
            "give the same folder as --peft_model too.",
            name,
        )
    return target


def _prompt_encoder(target: Checkpoint, options: LoadOptions) -> PromptEncoder:
    from gaudi_spec.models.checkpoint import load_generation_config, load_tokenizer

    tokenizer, config = load_tokenizer(target, options), target.config.get_text_config()
    limit = max_context(config)
    require(
        (options.max_context or limit) <= limit,
        f"--max_context {options.max_context} is more than the {limit} tokens that {target.name} can read. Lower it.",
    )
    ends = load_generation_config(target).eos_token_id
    ends = tokenizer.eos_token_id if ends is None else ends
    ends = [] if ends is None else [ends] if isinstance(ends, int) else ends
    if target.tokenizer_folder != target.path and tokenizer.eos_token_id not in (None, *ends):
        ends = [*ends, tokenizer.eos_token_id]  # the adapter has learned to end with its own tokenizer's
    vocab_size = (target.adapter and target.adapter.vocab_size) or getattr(config, "vocab_size", None)
    return PromptEncoder(tokenizer, options.max_context or limit, tuple(ends), vocab_size)
