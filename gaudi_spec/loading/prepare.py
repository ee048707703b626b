"""From model names to an engine, in two stages, so that all is checked before any weights are loaded.

torch is imported only inside the functions: Gaudi's environment variables must be set before it.
"""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import GaudiSpecError, InputError, UnsupportedError, require
from gaudi_spec.host import launch
from gaudi_spec.host.extras import require_extra
from gaudi_spec.host.files import user_path
from gaudi_spec.host.memory import importing
from gaudi_spec.loading import choose
from gaudi_spec.loading.choose import Selection, select
from gaudi_spec.options import LoadOptions, read_options
from gaudi_spec.parallel.config import read_sharding

if TYPE_CHECKING:
    from gaudi_spec.engine.engine import Engine
    from gaudi_spec.models.checkpoint import Checkpoint
    from gaudi_spec.runners.base import Runner

_log = logging.getLogger(__name__)
_UNBOUNDED_CONTEXT = 1 << 17  # for models whose config names no limit


def load(model: str | os.PathLike[str], assistant: str | os.PathLike[str] | None = None, **options: Any) -> Engine:
    """Load a target and, if given, its assistant, by Hub name or folder.

    The assistant "self" is a low-bit copy of the target. `options` are named after the command line's flags:
    `device`, `runner`, `quantize`, `assistant_quantize`, `bf16`, `threads`, `max_context`, `token`, `peft_model`,
    `trust_remote_code`, `trust_remote_code_tokenizer`, `attn_implementation`, `torch_compile`, `openvino_device` and
    `deepspeed_config`. `revision` is the target's, and `gaudi` takes a `GaudiOptions`.
    """
    return prepare(_name(model), None if assistant is None else _name(assistant), read_options(options)).load()


def _name(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        remedy = " For a model that is loaded already, use gaudi_spec.adapt." if hasattr(model, "generate") else ""
        raise InputError(f"load takes a Hub name or a folder, not {type(model).__name__}.{remedy}")
    return os.fspath(model)


@importing()
def prepare(model: str, assistant: str | None, options: LoadOptions, *, drafts: bool = True) -> Prepared:
    """Read configs and tokenizers, and choose the runners. `drafts` is False if the job will never draft."""
    from gaudi_spec.gaudi.detect import prepare_environment

    options = replace(options, device=prepare_environment(options))
    options = replace(options, bf16=read_sharding(options, launch.world_size()).bf16)

    from gaudi_spec.models import checkpoint as checkpoints

    target = checkpoints.open_checkpoint(model, options, revision=options.revision)
    prompts = _prompt_encoder(target, options)
    if target.exported_for:
        _check_export(target, options)
    if options.peft_model:
        _check_adapter(options.peft_model, options)
    if launch.world_size() > 1:
        return _prepare_ranks(target, assistant, prompts, options)
    selection = _select_for_target(target, options, drafts)
    helper = None
    if assistant is not None and selection.runner == "stock":
        require(options.runner != "stock", "--runner stock decodes without drafts. Drop it, or --assistant_model.")
        _log.warning("The assistant is not used: %s.", selection.reason)
    elif assistant is not None:
        helper = prepare_assistant(assistant, target, options)
    return Prepared(target, selection, prompts, options, helper)


@dataclass(frozen=True)
class PreparedAssistant:
    checkpoint: Checkpoint
    selection: Selection
    tokenizer: Any  # None if it is the target's
    options: LoadOptions

    def fetch(self) -> PreparedAssistant:
        from gaudi_spec.models.checkpoint import fetch_weights

        return replace(self, checkpoint=fetch_weights(self.checkpoint, self.options))

    def load(self) -> Runner | None:
        try:
            return choose.load(self.checkpoint, self.options, self.selection, assistant=True)
        except UnsupportedError as error:
            _log.warning("The assistant is not used: %s", error)
            return None


@dataclass(frozen=True)
class Prepared:
    """All but the weights."""

    target: Checkpoint
    selection: Selection
    prompts: PromptEncoder
    options: LoadOptions
    assistant: PreparedAssistant | None

    @property
    def runner(self) -> str:
        return self.selection.runner

    def load(self) -> Any:
        """An `Engine`, or for the stock runner its counterpart that does not draft."""
        from gaudi_spec.engine.engine import Engine
        from gaudi_spec.models.checkpoint import fetch_weights

        target = fetch_weights(self.target, self.options)
        helper = self.assistant and self.assistant.fetch()
        if self.runner == "stock":
            return self._load_stock(target, self.selection.reason)
        try:
            runner = choose.load(target, self.options, self.selection)
        except UnsupportedError as error:
            if self.options.runner != "auto" or self.options.quantize != "none":
                raise
            _log.warning("%s Decoding goes on plainly, without drafts.", error)
            return self._load_stock(target, "as no other runner takes it")
        return Engine(runner, self.prompts, helper.load() if helper else None, helper and helper.tokenizer)

    def _load_stock(self, target: Checkpoint, reason: str) -> Any:
        from gaudi_spec.stock import engine as stock

        _log.info("Target %s: stock runner, %s.", target.name, reason)
        return stock.load(target, self.options, self.prompts)


class _PreparedRanks(Prepared):
    """Under a launcher: the target is sharded, and rank 0 alone has the assistant."""

    def load(self) -> Any:
        from gaudi_spec.models.checkpoint import fetch_weights
        from gaudi_spec.parallel import loading as parallel
        from gaudi_spec.parallel.engine import ShardedEngine

        group, helper = parallel.join(self.options.device), self.assistant
        target = group.in_turn(lambda: fetch_weights(self.target, self.options))
        helper = group.jointly(lambda: helper and helper.fetch())
        runner = parallel.load(target, self.options)
        choose.announce(target.name, runner, self.selection, assistant=False)
        drafter = group.jointly(lambda: helper.load() if helper else None)
        return ShardedEngine(runner, self.prompts, drafter, helper and helper.tokenizer)


def _prepare_ranks(target: Checkpoint, assistant: str | None, prompts: PromptEncoder, options: LoadOptions) -> Prepared:
    from gaudi_spec.gaudi.quant_config import measuring
    from gaudi_spec.parallel import loading as parallel

    parallel.check(target.config, options)
    _check_ranks_assistant(assistant)  # on every rank, so that none waits for rank 0
    helper = None
    if assistant is not None and measuring(options.gaudi):
        _log.warning("The assistant is not used: FP8 measurements are taken with plain decoding.")
    elif assistant is not None and launch.is_leader():
        helper = prepare_assistant(assistant, target, options)
    parallel.join(options.device)  # now, since joining has a time-out and rank 0 may have much to read before `load`
    return _PreparedRanks(target, Selection("torch", "as it can be sharded"), prompts, options, helper)


def _check_ranks_assistant(name: str | None) -> None:
    require(
        name != "self" or launch.world_size() == 1,
        "The assistant 'self' would be a whole copy of the target on rank 0. Name a small one.",
    )


def _check_export(target: Checkpoint, options: LoadOptions) -> None:
    conflicts = {
        f"the {options.runner} runner": options.runner not in ("auto", target.exported_for),
        "--peft_model": options.peft_model,
        "sharding over several ranks": launch.world_size() > 1,
    }
    for what, asked in conflicts.items():
        require(
            not asked, f"{target.name} was exported for {target.exported_for}, and {what} needs the original model."
        )


def _select_for_target(target: Checkpoint, options: LoadOptions, drafts: bool) -> Selection:
    from gaudi_spec.gaudi.quant_config import measuring

    if target.exported_for:
        return choose.select_for_export(target, options, options.quantize)
    stock = None
    if options.runner == "stock":
        stock = "as asked"
    elif measuring(options.gaudi):
        stock = "as FP8 measurements are taken with plain decoding"
    elif options.runner == "auto" and options.device == "hpu" and not drafts:
        stock = "as nothing drafts"
    if stock:
        require(options.quantize == "none", f"--quantize does not apply to the stock runner, chosen {stock}. Drop it.")
        return Selection("stock", stock)
    try:
        return select(target.config, options)
    except UnsupportedError as error:
        if options.quantize != "none":
            raise
        _log.warning("%s Decoding goes on plainly, through transformers.", error)
        return Selection("stock", "as no other runner takes the target")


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
    if checkpoint.exported_for:
        selection = choose.select_for_export(checkpoint, options, options.assistant_quantize or "none")
        return PreparedAssistant(checkpoint, selection, tokenizer, options)
    try:
        return PreparedAssistant(checkpoint, select(checkpoint.config, options, assistant=True), tokenizer, options)
    except UnsupportedError as error:
        raise UnsupportedError(f"{name} cannot be the assistant. {error} Choose another, or none.") from None


def _takes_native(target: Checkpoint, options: LoadOptions) -> bool:
    try:
        select(target.config, replace(options, runner="native"))
    except GaudiSpecError:
        return False
    return True


def _check_adapter(name: str, options: LoadOptions) -> None:
    from gaudi_spec.models.hub import fetch_description

    require_extra("peft", "--peft_model", "peft")
    folder = user_path(name) if user_path(name).is_dir() else fetch_description(name, None, options.token)
    require((folder / "adapter_config.json").is_file(), f"{name} has no adapter_config.json. Give a PEFT adapter.")


def _prompt_encoder(target: Checkpoint, options: LoadOptions) -> PromptEncoder:
    from gaudi_spec.models.checkpoint import load_generation_config, load_tokenizer

    tokenizer, config = load_tokenizer(target, options), target.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or _UNBOUNDED_CONTEXT
    require(
        (options.max_context or limit) <= limit,
        f"--max_context {options.max_context} is more than the {limit} tokens that {target.name} can read. Lower it.",
    )
    ends = load_generation_config(target).eos_token_id
    ends = tokenizer.eos_token_id if ends is None else ends
    ends = [] if ends is None else [ends] if isinstance(ends, int) else ends
    return PromptEncoder(tokenizer, options.max_context or limit, tuple(ends), getattr(config, "vocab_size", None))
