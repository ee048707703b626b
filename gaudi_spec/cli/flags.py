"""The flags that several commands share, and their conversion to `LoadOptions` and `Settings`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

from gaudi_spec.cli.parser import whole_number
from gaudi_spec.decoding.settings import ACCEPTANCE_RULES, Settings, unescape_stop
from gaudi_spec.errors import first_line
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.host.files import read_small
from gaudi_spec.options import DEVICES, MAX_THREADS, PRECISIONS, RUNNERS, LoadOptions
from gaudi_spec.runners.base import MAX_DRAFTS, MAX_TREE_SIZE


def add_model_arguments(parser: argparse.ArgumentParser, *, model: str | None = None) -> None:
    """Which models to load, and how. `--model_name_or_path` is required unless `model` gives its default."""
    add = parser.add_argument_group("models").add_argument
    add(
        "--model_name_or_path",
        "--model",
        metavar="MODEL",
        default=model,
        required=model is None,
        help="the target: a name on the Hugging Face Hub, a folder, a GGUF file, or owner/model-GGUF:Q4_K_M",
    )
    add(
        "--assistant_model",
        metavar="MODEL",
        help="a small model or a trained drafter; `auto` finds one, `mtp` is the target's own drafting layer, "
        "and `self` is a low-bit copy of the target",
    )
    add("--device", "-d", choices=DEVICES, default="auto", help="default: a Gaudi if there is one, else the CPU")
    add("--quantize", choices=PRECISIONS, default="none", help="the target's weights (default: none)")
    add("--assistant_quantize", choices=PRECISIONS, help="the assistant's weights (default: the fastest)")
    add("--bf16", action="store_true", help="compute in bfloat16 on the runners that use torch")
    add("--runner", choices=RUNNERS, default="auto", help="what executes the models (default: auto)")
    add("--openvino_device", metavar="NAME", help="run on OpenVINO's CPU (its default), GPU, NPU or AUTO")
    add("--threads", type=whole_number(1, MAX_THREADS), metavar="N", help="default: the usable physical cores")
    add("--max_context", type=whole_number(2), metavar="N", help="the capacity of the KV cache, in tokens a row")
    add("--use_hpu_graphs", action="store_true", help="on a Gaudi, replay captured graphs")
    add("--torch_compile", action="store_true", help="compile the model with torch.compile")
    add("--peft_model", metavar="ADAPTER", help="a PEFT adapter to merge into the target")
    add("--model_revision", metavar="REVISION", help="the target's branch, tag or commit (default: main)")
    add("--token", help="a Hugging Face access token (default: HF_TOKEN, or the one saved by logging in)")
    add("--trust_remote_code", action="store_true", help="run Python code that comes with the model")
    add("--trust_remote_code_tokenizer", action="store_true", help="the same, for the tokenizer alone")
    add("--chat_template", metavar="FILE", help="a Jinja chat template, in place of the target's own")
    add("--parse_special_tokens", action="store_true", help="read those typed inside chat messages as tokens, not text")
    add("--attn_implementation", metavar="NAME", help="transformers' attention, such as eager or sdpa")
    add("--deepspeed_config", metavar="FILE", help="settings for DeepSpeed's inference engine, under its launcher")
    add("--local_rank", type=int, metavar="N", help="added by launchers, which also put it in the environment")
    add("--verbose_workers", action="store_true", help="under a launcher, show every rank's log")


def load_options(args: argparse.Namespace) -> LoadOptions:
    """Each field of `LoadOptions` and `GaudiOptions` takes the flag of its name, if the command has one."""
    gaudi = GaudiOptions(**_fields_of(GaudiOptions, args))
    return LoadOptions(**_fields_of(LoadOptions, args), revision=args.model_revision, gaudi=gaudi)


def add_drafting_arguments(
    parser: argparse.ArgumentParser, lookup: str = "on with an assistant", past: str = "with lookup"
) -> None:
    """`lookup` and `past` describe the command's defaults."""
    add = parser.add_argument_group("drafting").add_argument
    add(
        "--num_assistant_tokens",
        type=_draft_length,
        metavar="auto|N",
        help=f"a chain of N drafts a round, up to {MAX_DRAFTS}; 0 is plain decoding (default: auto, a paced tree)",
    )
    add(
        "--tree_size",
        type=whole_number(1, MAX_TREE_SIZE),
        metavar="N",
        help=f"the most drafts in a round's tree, up to {MAX_TREE_SIZE}; --num_assistant_tokens is then its depth",
    )
    add(
        "--prompt_lookup",
        action=argparse.BooleanOptionalAction,
        help=f"also draft from the text so far and from recycled tokens (default: {lookup})",
    )
    add(
        "--past_answers",
        action=argparse.BooleanOptionalAction,
        help=f"also draft from the answers given so far (default: {past})",
    )
    add("--acceptance", choices=ACCEPTANCE_RULES, help="the rule used when sampling (default: coupled)")


def add_decoding_arguments(parser: argparse.ArgumentParser, length: str = "%(default)s", past_end: str = "no") -> None:
    """A command changes the defaults with `parser.set_defaults`."""
    add = parser.add_argument_group("decoding").add_argument
    add("--max_new_tokens", type=whole_number(1), metavar="N", help=f"default: {length}")
    add("--min_new_tokens", type=int, metavar="N", help="forbid the end-of-text token before this many")
    add(
        "--ignore_eos",
        action=argparse.BooleanOptionalAction,
        help=f"go on past the end-of-text token (default: {past_end})",
    )
    add(
        "--stop",
        nargs="+",
        action="extend",
        type=unescape_stop,
        metavar="TEXT",
        help=r"end the answer before any of these; \n is a new line",
    )
    add("--do_sample", action="store_true", help="sample instead of decoding greedily")
    add("--temperature", type=float, metavar="X", help="0 is greedy (default: the checkpoint's, else 1)")
    add(
        "--top_p",
        type=float,
        metavar="X",
        help="sample from the likeliest tokens that add up to X (default: the checkpoint's)",
    )
    add("--top_k", type=int, metavar="N", help="sample from the N likeliest tokens (default: the checkpoint's)")
    add("--min_p", type=float, metavar="X", help="drop tokens less than X times as likely as the likeliest")
    add("--repetition_penalty", type=float, metavar="X", help="above 1 discourages tokens already in the text")
    add("--presence_penalty", type=float, metavar="X", help="taken off the logits of tokens already in the answer")
    add("--frequency_penalty", type=float, metavar="X", help="the same, for each time that they are in it")
    add("--seed", type=int, default=27, metavar="N", help="default: %(default)s")

    add = parser.add_argument_group("constrained output (the answer ends where the constraint does)").add_argument
    add("--json_schema", type=_json_schema, metavar="FILE|JSON", help="answers are JSON that meets this schema")
    add("--regex", metavar="PATTERN", help="answers match this regular expression")
    add("--choices", nargs="+", action="extend", metavar="TEXT", help="each answer is one of these")


def decoding_settings(args: argparse.Namespace) -> Settings:
    """Each field of `Settings` takes the flag of its name, if the command has one."""
    return Settings(**_fields_of(Settings, args))


def _fields_of(kind: type, args: argparse.Namespace) -> dict[str, Any]:
    values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def _json_schema(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text if text.lstrip().startswith("{") else read_small(text, megabytes=4))
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {text[:200]}: {error.strerror}; give a file, or JSON") from None
    except (RecursionError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"this is not JSON: {first_line(error).rstrip('.')}") from None
    if not isinstance(schema, dict):
        raise argparse.ArgumentTypeError(f'{text} must hold one JSON object, such as {{"type": "object"}}')
    return schema


def _draft_length(text: str) -> int | None:
    try:
        return None if text == "auto" else whole_number(0, MAX_DRAFTS)(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"must be auto or from 0 to {MAX_DRAFTS}, not {text!r}") from None
