"""From the assistant's name to all of it but its weights."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gaudi_spec.errors import GaudiSpecError, UnsupportedError, require
from gaudi_spec.host import launch
from gaudi_spec.host.files import user_path
from gaudi_spec.loading import candidates
from gaudi_spec.loading.backends import find_backend
from gaudi_spec.loading.choose import RunnerChoice
from gaudi_spec.loading.siblings import find_drafter, find_pard, find_sibling
from gaudi_spec.loading.trained import PreparedDrafter, prepare_drafter, prepare_mtp, why_no_mtp
from gaudi_spec.options import LoadOptions

if TYPE_CHECKING:
    from gaudi_spec.models.checkpoint import Checkpoint
    from gaudi_spec.runners.base import Runner

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedAssistant:
    checkpoint: Checkpoint
    choice: RunnerChoice
    tokenizer: Any  # None if it is the target's

    @property
    def name(self) -> str:
        return self.checkpoint.name

    def fetch(self) -> PreparedAssistant:
        from gaudi_spec.models.checkpoint import fetch_weights

        return replace(self, checkpoint=fetch_weights(self.checkpoint, self.choice.options))

    def load(self, target: Runner) -> Runner | None:
        """It has a runner of its own, whatever the target's is."""
        try:
            return self.choice.first(lambda chosen: chosen.load(self.checkpoint))
        except UnsupportedError as error:
            _log.warning("The assistant is not used: %s", error)
            return None


AnyAssistant = PreparedAssistant | PreparedDrafter


def assistant_for(choice: RunnerChoice, name: str, target: Checkpoint) -> AnyAssistant | None:
    _check_ranks_assistant(name)  # on every rank, so that none waits for rank 0
    return prepare_assistant(name, target, choice) if launch.is_leader() else None


def _check_ranks_assistant(name: str | None) -> None:
    require(
        name != "self" or launch.world_size() == 1,
        "The assistant 'self' would be a whole copy of the target on rank 0. Name a small one.",
    )


def prepare_assistant(name: str, target: Checkpoint, choice: RunnerChoice) -> AnyAssistant | None:
    """`choice` is the target's. None if the name is "auto" and none is found, which leaves lookup."""
    if name != "auto" or user_path(name).is_dir():
        return _prepare_named(name, target, choice)
    from gaudi_spec.models.checkpoint import drafters_beside

    beside: dict[Any, str] = dict.fromkeys(
        drafters_beside(target, choice.options), "a drafter published with the target"
    )
    known: dict[str | None, str] = {
        None if why_no_mtp(target) else "mtp": "the target's own layer",
        **beside,
        find_drafter(target.name, target.from_hub): "a drafter that was trained for the target",
        find_pard(target.name): "a sibling of the target that drafts a block a step",
        find_sibling(target.name): "a small sibling of the target",
    }
    for found, what in known.items():
        try:
            if found:
                prepared = _prepare_found(found, target, choice)
                _log.info("The assistant is %s, %s.", found, what)
                return replace(prepared, optional=True) if isinstance(prepared, PreparedDrafter) else prepared
        except GaudiSpecError as error:
            _log.warning("Passing over %s, %s: %s", found, what, error)
    _log.info("No assistant is known for %s that can be used, so drafts come from lookup.", target.name)
    return None


def _prepare_found(name: str, target: Checkpoint, choice: RunnerChoice) -> AnyAssistant:
    """It is fetched now, while there is something to fall back on, unless it comes with the target's weights."""
    return prepare_mtp(target, choice) if name == "mtp" else _prepare_named(name, target, choice).fetch()


def _prepare_named(name: str, target: Checkpoint, chosen: RunnerChoice) -> AnyAssistant:
    from gaudi_spec.models.checkpoint import load_tokenizer, locate, read_config, share_a_tokenizer

    options = chosen.options
    if name == "mtp" and not user_path(name).is_dir():
        return prepare_mtp(target, chosen)
    _check_ranks_assistant(name)
    if name == "self":
        require(
            options.assistant_quantize or _takes_native(target, options),
            "The assistant 'self' needs the native CPU runner, which cannot serve here. Name a small model.",
        )
        checkpoint, tokenizer = target, None
        options = replace(options, assistant_quantize=options.assistant_quantize or "int4")
    else:
        located = locate(name, options)
        if drafter := prepare_drafter(located, target, chosen):
            return drafter
        checkpoint = read_config(located, options)
        tokenizer = None if share_a_tokenizer(checkpoint, target) else load_tokenizer(checkpoint, options)
        options = replace(options, peft_model=None)
    choice = RunnerChoice(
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
