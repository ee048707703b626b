"""`gaudi-spec bench record`: how an assistant ranks a target's tokens, which `bench gaudi` replays."""

from __future__ import annotations

import argparse
import json
from dataclasses import replace

from gaudi_spec.bench.measurements import FORMAT_VERSION
from gaudi_spec.bench.workload import read_cases
from gaudi_spec.cli.bench import add_prompt_arguments
from gaudi_spec.cli.parser import Parser
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import require
from gaudi_spec.host.files import user_path, write_text
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.options import PRECISIONS, LoadOptions

_NEW_TOKENS, _ROWS = 128, 13
_NEEDED = "A record needs an assistant model with the target's tokenizer."


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--model_name_or_path", "--model", required=True, metavar="MODEL", help="the target")
    add("--assistant_model", required=True, metavar="MODEL", help="a small model with the target's tokenizer")
    add("--record", required=True, metavar="FILE", help="a new file to write; it holds no text")
    add("--quantize", choices=PRECISIONS, default="none", help="the target's weights (default: none)")
    add("--top_p", type=float, metavar="P", help="sample with this cut (default: greedy)")
    add_prompt_arguments(parser)
    add("--token", help="a Hugging Face access token (default: HF_TOKEN, or the one saved by logging in)")


def run(args: argparse.Namespace) -> int:
    path = user_path(args.record)
    require(path.parent.is_dir(), f"The folder of {args.record} does not exist.")
    require(not path.exists(), f"{args.record} exists. Delete it, or give another name.")
    # A checkpoint's own values would apply to those that are left out, and a record follows no penalty.
    settings = Settings(_NEW_TOKENS, temperature=1, top_k=0, min_p=0, repetition_penalty=1, num_assistant_tokens=0)
    settings = settings if args.top_p is None else replace(settings, do_sample=True, top_p=args.top_p, seed=0)
    cases = read_cases(args.prompt_file, args.column_name, args.per_category, args.prompt_encoding)
    options = LoadOptions(quantize=args.quantize, assistant_quantize="none", token=args.token)
    prepared = prepare(args.model_name_or_path, args.assistant_model, options)

    from gaudi_spec.bench.ranks import record_ranks, same_tokenizer
    from gaudi_spec.runners.trained import TrainedRunner

    require(same_tokenizer(prepared), _NEEDED)
    with prepared.load() as engine:
        assistant = getattr(engine, "assistant", None)
        require(assistant and not isinstance(assistant, TrainedRunner), _NEEDED)
        prompts, chat = [case.prompt for case in cases], bool(engine.tokenizer.chat_template)
        record = record_ranks(assistant, engine.generate(prompts, settings, chat=chat, batch_size=_ROWS))  # type: ignore[arg-type]
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, "record": record}))
    print(f"{len(record['ranks'])} tokens, of which {record['ranks'].count(0)} were the assistant's first choice.")
    return 0
