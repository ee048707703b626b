"""What each field of a `GenerationConfig` means to our loop. A field that is not listed here goes to the parent."""

import logging
from collections.abc import Mapping
from typing import Any

from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.runners.base import MAX_DRAFTS

log = logging.getLogger(__name__)

# The loop does these itself, on the device.
_SERVED = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings", "ignore_eos"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "bad_words_ids"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "num_return_sequences", "return_dict_in_generate"),
    *("output_scores", "output_logits", "num_assistant_tokens", "num_assistant_tokens_schedule", "static_shapes"),
    *("use_mtp", "speculation_type"),
}
# transformers' own processors do these, on the host.
_ON_HOST = {
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h", "no_repeat_ngram_size", "sequence_bias"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
    *("remove_invalid_values", "renormalize_logits", "watermarking_config"),
}
# These say how the parent reaches its answer, and do not change it.
_TUNING = {
    *("use_cache", "cache_implementation", "max_cache_len", "return_legacy_cache", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "assistant_confidence_threshold", "assistant_lookbehind"),
    *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("trim_logits", "reuse_cache", "bucket_size", "bucket_internal", "reduce_recompile", "limit_hpu_graphs"),
    *("clear_hpu_graphs_cache", "attn_softmax_bf16", "use_flash_attention", "flash_attention_recompute"),
    *("flash_attention_causal_mask", "flash_attention_fast_softmax", "use_flex_attention", "use_fused_rope"),
    *("valid_sequence_lengths", "attn_batch_split", "decode_attn_batch_split", "logits_bf16"),
}
# Greedy search and sampling do not read these in the parent either.
_UNREAD = {
    *("length_penalty", "early_stopping", "diversity_penalty", "low_memory", "penalty_alpha"),
    *("decoder_start_token_id", "transformers_version"),
}
# optimum-habana's `generate` takes these too. On an HPU, `hpu_graphs` and the attention fields reach the runner.
TUNING_ARGUMENTS = _TUNING | {"lazy_mode", "hpu_graphs"}

_EXACT_CACHES = (None, "dynamic", "static", "hybrid", "hybrid_chunked", "sliding_window")


class UndraftableError(UnsupportedError):
    """A kind of decoding that the parent, too, does only without drafts."""


def changed_fields(config: Any) -> dict[str, Any]:
    """The fields that differ from the library's defaults. Entries that the library does not know are left out."""
    defaults = vars(type(config)()) | getattr(config, "_get_default_generation_params", dict)()
    values = {name: getattr(config, name, None) for name in defaults if not name.startswith("_")}
    return {
        name: value
        for name, value in values.items()
        if value is not None and (value is not False if defaults[name] is None else value != defaults[name])
    }


def check_served(config: Any) -> None:
    """Raise `UnsupportedError` if the config asks for something that only the parent does."""
    mode = config.get_generation_mode().value
    if mode not in ("greedy_search", "sample", "assisted_generation"):
        raise UndraftableError(mode.replace("_", " "))
    if config.guidance_scale not in (None, 1):  # its second pass keeps a cache that drafts would spoil
        raise UndraftableError("guidance_scale")
    if config.cache_implementation not in _EXACT_CACHES:
        raise UnsupportedError(f"cache_implementation={config.cache_implementation!r}")
    if getattr(config, "speculation_type", None) not in (None, "dflash"):
        raise UnsupportedError(f"speculation_type={config.speculation_type!r}")
    others = changed_fields(config).keys() - _SERVED - _ON_HOST - _TUNING - _UNREAD
    others.discard("guidance_scale")
    if others:
        raise UnsupportedError(", ".join(sorted(others)))


def needs_host(config: Any) -> bool:
    """Whether transformers' own processors must see every token's logits."""
    wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    return bool(wants_scores or changed_fields(config).keys() & _ON_HOST)


def resolve_lengths(config: Any, width: int, explicit_max_length: bool, context: int) -> None:
    """Make `max_length` and `min_length` count the padded prompt and the new tokens, by transformers' rules."""
    if config.max_new_tokens is not None:
        config.max_length = width + config.max_new_tokens
    elif not explicit_max_length and "max_length" not in changed_fields(config):
        config.max_length = min(width + config.max_length, context)
    if config.min_new_tokens is not None:
        config.min_length = width + config.min_new_tokens
    require(
        config.max_length > width,
        f"The input has {width} tokens, which leaves no room within max_length={config.max_length}. "
        "Pass a positive max_new_tokens.",
    )


def to_settings(config: Any, width: int, on_host: bool, **own: Any) -> Settings:
    """`own` are `Settings` fields that a config lacks. On the host, transformers' processors shape the logits."""
    new_tokens = config.max_length - width
    ends = () if config._eos_token_tensor is None else tuple(config._eos_token_tensor.tolist())
    fields = {"max_new_tokens": new_tokens, "do_sample": bool(config.do_sample), "eos_token_ids": ends}
    names = ["temperature"] if config.do_sample else []
    if not on_host:
        names += ["repetition_penalty", *(("top_k", "top_p", "min_p") if config.do_sample else ())]
        fields["min_new_tokens"] = min(max((config.min_length or 0) - width, 0), new_tokens)
        # transformers never bans an end-of-text token.
        fields["bad_words_ids"] = [ids for ids in config.bad_words_ids or () if len(ids) != 1 or ids[0] not in ends]
    fields |= {name: getattr(config, name) for name in names if getattr(config, name) is not None}
    return Settings(**fields | own)


def draft_length(arguments: Mapping[str, Any], config: Any, assistant: Any) -> int | None:
    """The number of drafts a round that the caller fixed, in any of the places where transformers takes it."""
    sources = [arguments, changed_fields(config)]
    if hasattr(assistant, "generation_config"):
        sources.append(changed_fields(assistant.generation_config))
    count, schedule = (
        next((source[name] for source in sources if source.get(name) is not None), None)
        for name in ("num_assistant_tokens", "num_assistant_tokens_schedule")
    )
    if count is None or schedule not in (None, "constant"):
        return None  # transformers' heuristic schedules ask for what the planner does
    if isinstance(count, int) and count > MAX_DRAFTS:
        log.warning("num_assistant_tokens=%d is over the limit, so a round drafts %d tokens.", count, MAX_DRAFTS)
        return MAX_DRAFTS
    return count
