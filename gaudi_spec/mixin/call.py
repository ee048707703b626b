"""The arguments of one `generate` call, read into the loop's terms."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.generation import stopping_criteria as stopping
from transformers.integrations import is_deepspeed_zero3_enabled

from gaudi_spec.decoding.request import Token
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.arguments import refuse_media
from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.mixin import config as fields
from gaudi_spec.mixin.batch import PaddedPrompts
from gaudi_spec.mixin.processors import RowProcessor, check_row_wise

SETTINGS_ARGUMENTS = ("seed", "acceptance", "prompt_lookup", "tree_size")
OWN_ARGUMENTS = ("settings", "batch_size", "on_token", *SETTINGS_ARGUMENTS)  # no parent knows these


@dataclass(frozen=True)
class Listeners:
    """Those who follow a call as it goes. The last two are optimum-habana's."""

    on_token: Callable[[int, Token], object] | None = None
    streamer: Any = None
    iteration_times: list[float] | None = None
    profiler: Any = None


@dataclass(frozen=True)
class GenerateCall:
    batch: PaddedPrompts  # a row for each sequence to return
    settings: Settings
    batch_size: int
    listeners: Listeners
    needs_loop: bool  # it has arguments that no parent knows
    config: Any = None  # the resolved `GenerationConfig`; None when the caller gave `Settings`
    processors: list[RowProcessor] = field(default_factory=list)  # one for each row, or none
    criteria: list[Any] = field(default_factory=list)
    tuning: dict[str, Any] = field(default_factory=dict)  # arguments that do not change the answer


def read_call(model: Any, arguments: dict[str, Any], assistant: Any, tokenizer: Any) -> GenerateCall:
    """Raises `UnsupportedError`, naming the feature, for a call that only the parent serves."""
    rest = dict(arguments)
    needs_loop = not rest.keys().isdisjoint(OWN_ARGUMENTS)
    require(not {"inputs", "input_ids"} <= rest.keys(), "Pass the prompts once: as inputs or as input_ids.")
    inputs, mask = rest.pop("inputs", rest.pop("input_ids", None)), rest.pop("attention_mask", None)
    _read_media(model, rest)
    listeners = Listeners(**{name: rest.pop(name, None) for name in Listeners.__annotations__})
    batch_size = rest.pop("batch_size", None)
    require(
        batch_size is None or (isinstance(batch_size, int) and batch_size > 0),
        f"batch_size must be at least 1, not {batch_size!r}.",
    )
    if "settings" in rest:
        settings, samples = rest.pop("settings"), rest.pop("num_return_sequences", 1)
        require(isinstance(settings, Settings), "settings must be a gaudi_spec.Settings.")
        require(not rest, f"settings says how to decode, so leave out {', '.join(sorted(rest))}.")
        batch = PaddedPrompts.read(inputs, mask, _pad(model.generation_config)).repeat(samples)
        _check_in_step(batch, batch_size, listeners.streamer is not None)
        return GenerateCall(batch, settings, batch_size or len(batch), listeners, needs_loop)

    if rest.pop("synced_gpus", False) or is_deepspeed_zero3_enabled():
        raise UnsupportedError("weights that are gathered from other ranks at every step")
    own = {name: rest.pop(name) for name in SETTINGS_ARGUMENTS if name in rest}
    processors, criteria = list(rest.pop("logits_processor", ())), list(rest.pop("stopping_criteria", ()))
    allowed_tokens = rest.pop("prefix_allowed_tokens_fn", None)
    config, tuning = _resolve_config(model, rest)

    if inputs is None:
        require(config.bos_token_id is not None, "Pass input_ids: the model has no bos_token_id to start from.")
        inputs = [[config.bos_token_id]]
    model._prepare_special_tokens(config, device="cpu")
    ends, pad = config._eos_token_tensor, config._pad_token_tensor
    mask_pads = pad is not None and (ends is None or pad not in ends)
    batch = PaddedPrompts.read(inputs, mask, _pad(config), mask_pads).repeat(config.num_return_sequences)
    _check_in_step(batch, batch_size, listeners.streamer is not None or bool(criteria))
    if len(batch) > 1:
        check_row_wise(processors)

    context = getattr(model.config, "max_position_embeddings", None) or batch.width + config.max_length
    fields.resolve_lengths(config, batch.width, "max_length" in rest, context)
    # As in transformers, the caller's criterion replaces the one of its type that the config makes.
    given = {type(criterion): criterion for criterion in criteria}
    if stopping.MaxLengthCriteria in given:
        config.max_length = max(given[stopping.MaxLengthCriteria].max_length, batch.width + 1)
    ignore_eos = rest.get("ignore_eos", getattr(config, "ignore_eos", False))
    own["ignore_eos"] = bool(ignore_eos) or stopping.EosTokenCriteria in given
    criteria = [made for made in _criteria(config, tokenizer) if type(made) not in given] + criteria

    own["num_assistant_tokens"] = fields.draft_length(rest, config, assistant)
    if config.prompt_lookup_num_tokens:
        own.setdefault("prompt_lookup", True)
    if config.do_sample:
        own.setdefault("seed", int(torch.randint(2**62, (), device="cpu")))  # so that torch.manual_seed repeats it
    on_host = bool(processors or allowed_tokens) or fields.needs_host(config)
    settings = fields.to_settings(config, batch.width, on_host, **own)
    rows = range(len(batch) if on_host else 0)
    chains = [RowProcessor(model, config, batch, row, processors, allowed_tokens) for row in rows]
    return GenerateCall(
        batch, settings, batch_size or len(batch), listeners, needs_loop, config, chains, criteria, tuning
    )


def _read_media(model: Any, arguments: dict[str, Any]) -> None:
    """Images and sound are the parent's, if it is a multimodal wrapper. A processor marks text with type 0."""
    config = getattr(model, "config", None)
    if config is None or config.get_text_config() is config:
        forward = inspect.signature(model.forward).parameters if config else {}
        refuse_media(arguments.keys() - forward)
        return
    for name in ("token_type_ids", "mm_token_type_ids"):
        if name in arguments and not torch.as_tensor(arguments[name]).any():
            del arguments[name]


def _check_in_step(batch: PaddedPrompts, batch_size: int | None, needs_columns: bool) -> None:
    require(
        not needs_columns or batch_size is None or batch_size >= len(batch),
        f"A streamer and stopping_criteria see all {len(batch)} rows together, but batch_size={batch_size} decodes "
        "them in turn. Drop batch_size, or use on_token and stop_strings.",
    )


def _resolve_config(model: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config as the parent would merge it, and the tuning among its fields and the arguments."""
    rest = dict(arguments)
    if int(transformers.__version__.split(".")[0]) < 5:
        rest.setdefault("use_model_defaults", None)
    config, unknown = model._prepare_generation_config(rest.pop("generation_config", None), **rest)
    fields.check_served(config)
    others = unknown.keys() - fields.TUNING_ARGUMENTS - {"ignore_eos", "static_shapes"}
    if others:
        raise UnsupportedError(", ".join(sorted(others)))
    changed = fields.changed_fields(config) | {name: value for name, value in unknown.items() if value is not False}
    return config, {name: changed[name] for name in sorted(changed.keys() & fields.TUNING_ARGUMENTS)}


def _criteria(config: Any, tokenizer: Any) -> list[Any]:
    """The config's stops, other than the length and the end-of-text token, which the loop applies."""
    criteria = []
    if config.max_time is not None:
        criteria.append(stopping.MaxTimeCriteria(config.max_time))
    if config.stop_strings:
        require(tokenizer is not None, "stop_strings needs the tokenizer. Pass tokenizer= to generate or to adapt.")
        criteria.append(stopping.StopStringCriteria(tokenizer, config.stop_strings))
    return criteria


def _pad(config: Any) -> int:
    """The pad token, or else the first end-of-text token."""
    for ids in (config.pad_token_id, config.eos_token_id, 0):
        if ids is not None and (tokens := torch.as_tensor(ids).flatten().tolist()):
            break
    return tokens[0]
