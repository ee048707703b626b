"""What callers pass to `generate` and `stream`, turned into requests."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from numbers import Integral
from typing import Any

from gaudi_spec.decoding.request import Request, number_samples
from gaudi_spec.decoding.settings import Settings, unused_sampling
from gaudi_spec.errors import InputError, require, require_fields
from gaudi_spec.prompts import PromptEncoder

_log = logging.getLogger(__name__)

# Other libraries' names for our settings.
_OURS = {
    "max_tokens": "max_new_tokens",
    "max_length": "max_new_tokens",
    "stop_strings": "stop",
    "use_chat_template": "chat",
    "assistant_model": "gaudi_spec.load(model, assistant)",
    "num_return_sequences": "a list that repeats the prompt",
    "n": "a list that repeats the prompt",
    "num_beams": "gaudi_spec.adapt(model), whose generate has beam search",
}


def split_prompts(given: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as several. A list of messages or of ids is one prompt."""
    given = _as_list(given)
    if not isinstance(given, list) or (given and isinstance(given[0], Mapping | Integral)):
        return [given], False
    return [_as_list(one) for one in given], True


def merge_settings(settings: Settings | None, changes: Mapping[str, Any]) -> Settings:
    require(
        settings is None or isinstance(settings, Settings),
        f"settings must be a gaudi_spec.Settings, not {type(settings).__name__}. Or pass its fields as keywords.",
    )
    require_fields(changes, Settings, "a setting", _OURS)
    settings = replace(settings or Settings(), **changes)
    if not settings.do_sample and (unused := unused_sampling(settings)):
        _warn_once(f"Decoding is greedy without do_sample=True, so it does not use {', '.join(unused)}.")
    return settings


def make_requests(
    encoder: PromptEncoder, prompts: list[Any], settings: Settings, chat: bool, system_prompt: str | None
) -> list[Request]:
    requests = []
    for index, prompt in enumerate(prompts):
        try:
            requests.append(encoder.request(encoder.encode(prompt, chat=chat, system_prompt=system_prompt), settings))
        except InputError as error:
            raise type(error)(f"Prompt at index {index}: {error}" if len(prompts) > 1 else str(error)) from None
    return number_samples(requests)


def check_batch_size(size: Any) -> int:
    require(isinstance(size, Integral) and int(size) > 0, f"batch_size must be a whole number from 1, not {size!r}.")
    return int(size)


def _as_list(value: Any) -> Any:
    """Tensors, arrays, columns of tables and generators."""
    if hasattr(value, "tolist"):
        return value.tolist()
    # A set has no order for the answers to come in, and a table iterates over its column names.
    whole = isinstance(value, str | bytes | bytearray | Mapping | set | frozenset) or hasattr(value, "columns")
    return list(value) if isinstance(value, Iterable) and not whole else value


@cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
