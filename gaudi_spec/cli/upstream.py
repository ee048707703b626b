"""The flags that come from optimum-habana's script and tune an HPU, are unnecessary here, or are refused."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Container
from typing import Any

from gaudi_spec.errors import require
from gaudi_spec.jobs.notes import not_needed

logger = logging.getLogger(__name__)

_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}  # None leaves the default to `GaudiOptions`
_NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}
_PATH: dict[str, Any] = {"metavar": "PATH"}


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower()[0] in "ty1"


_TRUTH: dict[str, Any] = {"nargs": "?", "const": True, "type": _truth, "metavar": "BOOL"}

# Each is a field of `GaudiOptions`.
_GAUDI_FLAGS = {
    "Gaudi: graphs and attention": (
        ("--limit_hpu_graphs", _SWITCH, "read prompts outside graphs, to save memory"),
        ("--regional_compile", _SWITCH, "with --torch_compile, compile layer by layer"),
        ("--force_static_compile", _SWITCH, "with --torch_compile, forbid dynamic shapes"),
        ("--cache_size_limit", _NUMBER, "sets torch._dynamo.config.cache_size_limit"),
        ("--dynamo_specialize_float", _SWITCH, "sets torch._dynamo.config.specialize_float"),
        ("--dynamo_allow_unspec_int_on_nn_module", _SWITCH, "sets that dynamo option (always on)"),
        ("--attn_softmax_bf16", _SWITCH, "attention's softmax in bfloat16"),
        ("--sdp_on_bf16", _SWITCH, "let torch's SDPA reduce in bfloat16"),
        ("--use_flash_attention", _TRUTH, "Habana's fused attention"),
        ("--flash_attention_recompute", _TRUTH, "its recompute mode, to save memory"),
    ),
    "Gaudi: for --runner stock": (
        ("--reuse_cache", _SWITCH, "allocate the KV cache once"),
        ("--trim_logits", _SWITCH, "logits for the prompt's last token only"),
        ("--bucket_size", _NUMBER, "grow shapes in steps of N tokens"),
        ("--bucket_internal", _SWITCH, "apply the buckets inside an allocated cache"),
        ("--reduce_recompile", _SWITCH, "prepare inputs on the host"),
        ("--clear_hpu_graphs_cache", _SWITCH, "free the graphs after each call"),
        ("--flash_attention_causal_mask", _TRUTH, "fused attention's own causal mask for prompts"),
        ("--flash_attention_fast_softmax", _TRUTH, "its fast softmax (default: on)"),
        ("--use_flex_attention", _SWITCH, "flex attention"),
        ("--attn_batch_split", _NUMBER, "split a batch of prompts in N, across cards"),
        ("--decode_attn_batch_split", _NUMBER, "the same while decoding"),
    ),
    "Gaudi: quantization (for FP8, set QUANT_CONFIG to a Neural Compressor JSON file)": (
        ("--load_quantized_model_with_autogptq", _SWITCH, "the target is a GPTQ checkpoint"),
        ("--load_quantized_model_with_autoawq", _SWITCH, "the target is an AWQ checkpoint"),
        ("--load_quantized_model_with_inc", _SWITCH, "load a quantized target with Neural Compressor"),
        ("--local_quantized_inc_model_path", _PATH, "the same, from this folder"),
        ("--quantize_with_bnb", _SWITCH, "quantize the target to NF4 with bitsandbytes"),
        ("--disk_offload", _SWITCH, "with FP8, load through the disk when the host's memory is short"),
        ("--save_quantized_model_with_inc", _SWITCH, "save the FP8 model"),
        ("--saved_model_path", _PATH, "where to save it (default: inc_quantized_model)"),
        ("--const_serialization_path --csp", _PATH, "keep constants on disk instead of in the host's memory"),
    ),
    "profiling": (
        ("--profiling_steps", _NUMBER, "record a trace of N tokens"),
        ("--profiling_warmup_steps", _NUMBER, "skip this many first"),
        ("--profiling_record_shapes", _SWITCH, "record tensors' shapes too"),
        ("--profile_whole_sequences", _SWITCH, "a step is an iteration, not a token"),
    ),
}

UNNECESSARY = {
    "use_kv_cache": "the KV cache is always on",
    "show_graphs_count": "the count is always shown on an HPU",
    "input_embeds": "a prompt's own embeddings give the same text as its tokens",
}

_PT2E = (
    "PT2E exports a whole model with a growing cache, which cannot take back a draft. "
    "Use FP8 through QUANT_CONFIG on a Gaudi, or --quantize int8 on a CPU."
)
_MLCOMMONS = (
    "MLCommons' dataset is a pickle, which runs code when it is read. Export its prompts with pandas' "
    "`to_json(path, orient='records', lines=True)` and pass --prompt_file; results.json has the token ids."
)
_STRATEGY = (
    "several cards are driven through DeepSpeed's tensor parallelism. "
    "Drop the flag, and start the command with `deepspeed --num_gpus N`."
)
REFUSED = {
    "pt2e_save": (_SWITCH, _PT2E),
    "pt2e_path": (_PATH, _PT2E),
    "pt2e_quant_dtype": ({"metavar": "DTYPE"}, _PT2E),
    "mlcommons_dataset": (_PATH, _MLCOMMONS),
    "parallel_strategy": ({"choices": ("none", "tp", "ep")}, _STRATEGY),
}

# Flags that upstream lacks. An abbreviation that works there must not become ambiguous through them.
OWN_FLAGS = frozenset(
    {
        *("--model", "--runner", "--max_context", "--quantize", "--assistant_quantize", "--threads"),
        *("--tree_size", "--chat_template"),
        *("--num_assistant_tokens", "--prompt_lookup", "--no-prompt_lookup", "--acceptance", "--compare"),
        *("--stop", "--repetition_penalty", "--min_new_tokens", "--min_p", "--system_prompt", "--resume"),
        *("--prompt_file", "--prompt_encoding", "--dataset_config", "--dataset_split", "--deepspeed_config"),
        *("--json_schema", "--regex", "--choices", "--presence_penalty", "--frequency_penalty"),
        *("--past_answers", "--no-past_answers", "--prompt_template", "--prompt_sheet", "--output_file"),
        *("--openvino_device", "--parse_special_tokens", "--log_level", "--version"),
    }
)


def add_gaudi_arguments(parser: argparse.ArgumentParser, skip: Container[str] = ()) -> None:
    """The flags that `flags.load_options` reads into `GaudiOptions`, but for the groups titled in `skip`."""
    for title, flags in _GAUDI_FLAGS.items():
        if title in skip:
            continue
        group = parser.add_argument_group(title)
        for names, kind, summary in flags:
            group.add_argument(*names.split(), **kind, help=summary)


def add_inert_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("other flags of optimum-habana's script")
    for name in UNNECESSARY:
        add_unnecessary_argument(group, name)
    for name, (kind, _) in REFUSED.items():
        group.add_argument(f"--{name}", **kind, help="refused, with an alternative")


def add_unnecessary_argument(parser: argparse._ActionsContainer, name: str) -> None:
    parser.add_argument(f"--{name}", action="store_true", help=f"not needed: {UNNECESSARY[name]}")


def note_unnecessary(args: argparse.Namespace) -> None:
    for name, reason in UNNECESSARY.items():
        if getattr(args, name, False):
            logger.info("%s", not_needed(reason, name))


def check_refused(args: argparse.Namespace) -> None:
    for name, (_, reason) in REFUSED.items():
        require(getattr(args, name) in (None, "none"), f"--{name} is not supported: {reason}")
    require(args.dataset_name not in ("mlcommons", "openorca"), f"That dataset is not supported: {_MLCOMMONS}")
