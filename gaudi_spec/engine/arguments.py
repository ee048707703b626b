"""What callers pass to `generate` and `stream`, turned into requests."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple, Protocol

from gaudi_spec.apis.batch import BatchLine, ask, split_line
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.decoding.request import Completion, Request, number_samples
from gaudi_spec.decoding.settings import ROOM, Settings, unused_sampling
from gaudi_spec.engine.prompts import PromptEncoder, is_messages
from gaudi_spec.errors import InputError, require, require_fields

_log = logging.getLogger(__name__)

# Other libraries' names for our settings.
_OURS = {
    "max_tokens": "max_new_tokens",
    "max_length": "max_new_tokens",
    "stop_strings": "stop",
    "response_format": "json_schema",
    "echo": "prompt_logprobs",
    "use_chat_template": "chat",
    "assistant_model": "gaudi_spec.load(model, assistant)",
    "num_return_sequences": "a list that repeats the prompt",
    "n": "a list that repeats the prompt",
    "num_beams": "gaudi_spec.adapt(model), whose generate has beam search",
}
_MEDIA = ("pixel_values", "input_features", "image_grid", "video_grid", "image_sizes")  # a processor's outputs
_CHAT_FIELDS = {field.name for field in fields(ChatOptions)}


class _Array(Protocol):
    def tolist(self) -> Any: ...


Tokenized = _Array | Mapping[str, Any]  # only its shape says whether it is one prompt or several


class Made(NamedTuple):
    request: Request  # an empty one, if there is an error
    settings: Settings  # as they were asked for
    error: str | None = None


def split_prompts(given: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as several. A list of messages or of ids is one prompt."""
    given = _as_list(given)
    if not isinstance(given, list):
        return [given], False
    items = [_as_list(one) for one in given]
    one = items and isinstance(items[0], Mapping | Integral) and not any(map(_is_body, items))
    return ([items], False) if one else (items, True)


def merge_settings(settings: Settings | None, changes: Mapping[str, Any], *, warn: bool = True) -> Settings:
    require(
        settings is None or isinstance(settings, Settings),
        f"settings must be a gaudi_spec.Settings, not {type(settings).__name__}. Or pass its fields as keywords.",
    )
    refuse_media(changes)
    require_fields(changes, Settings, "a setting", _OURS)
    if changes.get("num_assistant_tokens") == "auto":  # the flag's word for it
        changes = {**changes, "num_assistant_tokens": None}
    settings = replace(settings or Settings(), **changes)
    if warn and not settings.do_sample and (unused := unused_sampling(settings)):
        _warn_once(f"Decoding is greedy without do_sample=True, so it does not use {', '.join(unused)}.")
    return settings


def make_requests(
    encoder: PromptEncoder,
    prompts: list[Any],
    settings: Settings | None,
    chat: bool,
    system_prompt: str | None,
    keywords: Mapping[str, Any],
) -> list[Made]:
    """`keywords` set fields of `settings` and of `ChatOptions`. It raises only if no prompt can be decoded."""
    asked = {name: value for name, value in keywords.items() if name in _CHAT_FIELDS and value is not None}
    options, bodies = ChatOptions(**asked), any(map(_is_body, prompts))
    require(not (asked and bodies), f"A request has its own {', '.join(asked)}. Put that into each of them.")
    changes = {name: keywords[name] for name in keywords if name not in _CHAT_FIELDS}
    common = merge_settings(settings, changes, warn=not bodies)
    chat = bool(chat or asked or system_prompt is not None)

    def make(prompt: Any) -> Made:
        if not _is_body(prompt):
            ids = encoder.encode(prompt, chat=chat and options, system_prompt=system_prompt)
            own = common.with_room(chat=(is_chat := chat or is_messages(prompt)))
            return Made(encoder.request(ids, own, chat=options if is_chat else None), own)
        line, _ = split_line(prompt) or (BatchLine(None, None, prompt), None)
        flags = common.given | ({"temperature": 0} if changes.get("do_sample") is False else {})
        query = ask(line, flags, ROOM, system_prompt).query
        require(query.samples * len(query.prompts) == 1, "A request in a list has one answer. Repeat it for more.")
        return Made(query.requests(encoder)[0], query.settings)

    made, errors = [], []
    for index, prompt in enumerate(prompts):
        try:
            made.append(make(prompt))
        except InputError as error:
            made.append(Made(Request((), common), common, str(error)))
            errors.append(InputError(f"Prompt at index {index}: {error}") if len(prompts) > 1 else error)
    if errors and len(errors) == len(prompts):
        raise errors[0]
    if errors:
        _log.warning('%d of %d prompts have the finish_reason "error". %s', len(errors), len(prompts), errors[0])
    if _look_padded(prompts, getattr(encoder.tokenizer, "pad_token_id", None)):
        _warn_once("These ids look padded, and pads are read as prompt. Pass the tokenizer's whole output instead.")
    numbered = number_samples(one.request for one in made)
    seeded = (_is_body(prompt) and one.settings.seed != common.seed for prompt, one in zip(prompts, made, strict=True))
    return [  # a request's own seed gives the server's answer, wherever it stands
        one if own else one._replace(request=request) for one, request, own in zip(made, numbered, seeded, strict=True)
    ]


def unfinished(completion: Completion, asked: Settings) -> str | None:
    """Why the answer does not meet its constraint, if it was cut before the end."""
    if not asked.constraint or completion.finish_reason not in ("length", "stop"):
        return None
    if asked.json_schema is not None:
        with suppress(ValueError, RecursionError):
            if isinstance(json.loads(completion.text), dict | list | str):  # only the end of text was still to come
                return None
    elif completion.finish_reason == "stop" and completion.text in asked.choices:
        return None
    what, tokens = "JSON" if asked.json_schema is not None else "constrained answer", len(completion.token_ids)
    if completion.finish_reason == "stop":
        return f"The {what} was cut by a stop string. Leave that out."
    way_out = "Raise the limit on new tokens" if tokens >= asked.max_new_tokens else "The context is full"
    return f"The {what} was cut after {tokens} tokens. {way_out}."


def refuse_media(names: Iterable[Any]) -> None:
    media = sorted(name for name in map(str, names) if name.startswith(_MEDIA))
    require(
        not media,
        f"This model reads only text, so leave out {', '.join(media)}. For images or sound, load the whole wrapper "
        "with transformers' AutoModelForImageTextToText.",
    )


def check_batch_size(size: Any) -> int:
    require(isinstance(size, Integral) and int(size) > 0, f"batch_size must be a whole number from 1, not {size!r}.")
    return int(size)


def _is_body(value: Any) -> bool:
    """Whether this is a provider's request, bare or as a line of a batch file, and not a message."""
    if not isinstance(value, Mapping) or "role" in value:
        return False
    return not {"messages", "contents", "input", "prompt"}.isdisjoint(value) or split_line(value) is not None


def _as_list(value: Any) -> Any:
    """Tensors, arrays, columns of tables, generators and what a tokenizer returns."""
    if isinstance(value, Mapping) and "input_ids" in value:
        refuse_media(value)
        return _unpadded(_as_list(value["input_ids"]), _as_list(value.get("attention_mask")))
    is_table = hasattr(value, "columns") or hasattr(value, "column_names")
    require(not is_table, f"This {type(value).__name__} is a whole table. Pass the column that holds the prompts.")
    for method in ("to_pylist", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    whole = isinstance(value, str | bytes | bytearray | Mapping | set | frozenset)  # a set has no order for answers
    return list(value) if isinstance(value, Iterable) and not whole else value


def _unpadded(ids: Any, mask: Any) -> Any:
    if mask is None or not isinstance(ids, list):
        return ids
    require(isinstance(mask, list) and len(mask) == len(ids), "attention_mask must have the shape of input_ids.")
    if ids and not isinstance(ids[0], Integral):
        return [_unpadded(_as_list(row), _as_list(kept)) for row, kept in zip(ids, mask, strict=True)]
    return [token for token, kept in zip(ids, mask, strict=True) if kept]


def _look_padded(prompts: list[Any], pad: int | None) -> bool:
    """Rows of one length, with pads at an edge. A single one that starts every row is the start-of-text token."""
    if len(prompts) < 2 or not all(isinstance(row, list) and len(row) == len(prompts[0]) for row in prompts):
        return False
    starts = [row[0] == pad for row in prompts]
    return any(row[-1] == pad or row[:2] == [pad, pad] for row in prompts) or (any(starts) and not all(starts))


@cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
