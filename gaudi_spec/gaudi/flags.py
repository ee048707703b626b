"""Which of optimum-habana's flags apply to a run. This module imports nothing heavy."""

from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import require
from gaudi_spec.gaudi import software
from gaudi_spec.gaudi_options import STOCK_ONLY
from gaudi_spec.options import LoadOptions

_PROFILING = ("profiling_warmup_steps", "profiling_steps", "profiling_record_shapes", "profile_whole_sequences")
_GRAPHS = ("use_hpu_graphs", "limit_hpu_graphs")
_ATTENTION = ("use_flash_attention", "flash_attention_recompute", "attn_softmax_bf16")
_COMPILING = (
    "regional_compile",
    "force_static_compile",
    "cache_size_limit",
    "dynamo_specialize_float",
    "dynamo_allow_unspec_int_on_nn_module",
)


def check_flags(options: LoadOptions, device: str) -> None:
    """Refuse what would change the weights on an HPU, and cannot here."""
    if device == "hpu":
        return
    instead = "On a CPU, use --quantize int8 or --quantize int4."
    require(not options.gaudi.quant_config, f"QUANT_CONFIG asks for FP8, which needs a Gaudi: unset it. {instead}")
    require(not options.gaudi.loader, f"--{options.gaudi.loader} needs a Gaudi. {instead}")


def unneeded_flags(options: LoadOptions, device: str, runner: str) -> list[str]:
    """One line for the log for each kind of flag that was given and has no effect on this device and runner."""
    gaudi, optimum = options.gaudi, software.uses_optimum()
    reasons: dict[str, list[str]] = {}
    for name in gaudi.changed():
        if name in _PROFILING:
            reason = "" if gaudi.profiling_steps else "--profiling_steps is 0"
        elif device != "hpu":
            reason = "this is a CPU, not an HPU"
        elif name in (*STOCK_ONLY, *_ATTENTION, *_GRAPHS, *_COMPILING) and runner == "stock" and not optimum:
            reason = "transformers' own generate decodes, not optimum-habana's"
        elif name in (*STOCK_ONLY, *_ATTENTION, *_GRAPHS, *_COMPILING) and runner == "general":
            reason = "the general runner has no fixed shapes"
        elif name in STOCK_ONLY and runner != "stock":
            reason = "the torch runner has its own static cache, shapes and mask (they apply to --runner stock)"
        elif name.endswith("attn_batch_split"):
            reason = "the stock runner has one card"
        elif name in _COMPILING and not software.compiles(options):
            reason = "--torch_compile is off"
        elif name in _GRAPHS and software.compiles(options):
            reason = "torch.compile takes the place of HPU graphs"
        elif name in ("limit_hpu_graphs", "clear_hpu_graphs_cache") and not gaudi.use_hpu_graphs:
            reason = "--use_hpu_graphs is off"
        elif name.startswith("flash_attention") and not gaudi.use_flash_attention:
            reason = "--use_flash_attention is off"
        elif name == "attn_softmax_bf16" and not options.bf16:
            reason = "--bf16 is off"
        elif name == "saved_model_path" and not gaudi.save_quantized_model_with_inc:
            reason = "--save_quantized_model_with_inc is off"
        else:
            reason = ""
        if reason:
            reasons.setdefault(reason, []).append(f"--{name}")
    return [f"Not needed, since {reason}: {', '.join(names)}." for reason, names in reasons.items()]


def stock_is_baseline(settings: Settings) -> bool:
    """Whether the library's own `generate` is a fair rival. transformers' compiles anew at every step."""
    return software.uses_optimum() and not beyond_stock(settings)


def stock_decodes_plainly(settings: Settings) -> bool:
    """Whether it decodes when nothing drafts. It samples with `torch.multinomial`, which is distorted on the card."""
    return stock_is_baseline(settings) and settings.greedy


def beyond_stock(settings: Settings) -> str | None:
    """The setting that optimum-habana's `generate` would get wrong, as it takes its padded buffer for the text."""
    if name := settings.constraint or next(iter(settings.biases), None):
        return f"--{name}"
    if settings.min_new_tokens:
        return "--min_new_tokens"
    if settings.repetition_penalty != 1:
        return "--repetition_penalty"
    return "--bad_words of several tokens" if any(len(word) > 1 for word in settings.bad_words_ids) else None
