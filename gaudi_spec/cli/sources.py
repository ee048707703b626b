"""The flags that say where prompts come from."""

from __future__ import annotations

import argparse
import logging
import os
from itertools import cycle, islice
from typing import Any

from gaudi_spec.cli.parser import whole_number
from gaudi_spec.decoding.settings import unescape_stop
from gaudi_spec.errors import require
from gaudi_spec.jobs.notes import not_needed
from gaudi_spec.workloads.book import read_book
from gaudi_spec.workloads.dataset import read_dataset
from gaudi_spec.workloads.prompt_file import read_prompt_file
from gaudi_spec.workloads.prompt_set import InputRow, PromptSet
from gaudi_spec.workloads.rules import Rules
from gaudi_spec.workloads.template import Template

logger = logging.getLogger(__name__)

MAX_ROWS = 4096
PARTIAL_BATCHES = 5  # upstream's default for --n_iterations

_DEFAULT_PROMPTS = (
    "DeepSpeed is a machine learning framework",  # upstream's, so that default runs can be compared
    "The first thing to know about compilers is",
    "She opened the letter and",
    "A good loaf of bread needs",
    "By the end of the century, the city had",
    "def binary_search(items, key):",
    "The tides are caused by",
    "Nobody on board had noticed that",
)


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompts").add_argument
    add("--prompt", nargs="*", action="extend", metavar="TEXT", help="one or more prompts")
    add(
        "--prompt_file", metavar="FILE", help="text (one a line), CSV, Excel, Parquet, JSON or a batch file; - is stdin"
    )
    add("--use_chat_template", action="store_true", help="send each prompt as a user's chat message")
    add("--system_prompt", metavar="TEXT", help="a system message to put first; implies --use_chat_template")
    add("--batch_size", type=whole_number(1, MAX_ROWS), default=1, metavar="N", help="rows at once (default: 1)")
    add("--num_return_sequences", type=whole_number(1, MAX_ROWS), default=1, metavar="N", help="answers to each prompt")
    add("--max_input_tokens", type=int, default=0, metavar="N", help="cut prompts to N tokens (default: whole)")


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompt files and datasets").add_argument
    add("--dataset_name", metavar="NAME", help="a dataset on the Hugging Face Hub, or a folder of data files")
    add("--dataset_config", metavar="NAME", help="its configuration, if it has several")
    add("--dataset_split", metavar="NAME", help="default: test, else validation, else train")
    add("--column_name", metavar="NAME", help="the field with the prompts, if it has no obvious name")
    add("--prompt_template", metavar="TEXT", help=r"make each prompt of fields, as in 'About {subject}:\n{body}'")
    add("--prompt_sheet", metavar="NAME", help="the workbook's sheet, if several have prompts")
    add("--prompt_encoding", metavar="NAME", help="the prompt file's encoding, if it is not UTF-8 or UTF-16")
    add("--dataset_max_samples", type=int, default=-1, metavar="N", help="take only the first N prompts")
    add("--run_partial_dataset", action="store_true", help="take only --n_iterations batches (default: 5)")
    add("--resume", action="store_true", help="continue the run recorded for --output_dir or --output_file")
    add("--book_source", action="store_true", help="the prompt is the first --max_input_tokens of a novel")


def from_file(args: argparse.Namespace) -> bool:
    return args.prompt_file is not None or args.dataset_name is not None


def read_prompts(args: argparse.Namespace, rules: Rules) -> PromptSet:
    given = {
        "--prompt": bool(args.prompt),
        "--prompt_file": args.prompt_file is not None,
        "--dataset_name": args.dataset_name is not None,
        "--book_source": args.book_source,
    }
    sources = [flag for flag, present in given.items() if present]
    require(len(sources) < 2, f"{' and '.join(sources)} each give the prompts. Keep one.")
    require(args.prompt != [] or sources, "--prompt has no text after it. Give some, in quotes.")
    _note_unused(args, "there is no --dataset_name", given["--dataset_name"], "dataset_config", "dataset_split")
    _note_unused(args, "there is no --prompt_file", given["--prompt_file"], "prompt_encoding", "prompt_sheet")
    if from_file(args):
        return _read_many(args, sources[0], rules)

    require(args.prompt_template is None, "--prompt_template takes its fields from a --prompt_file. Give one.")
    require(not args.resume, "--resume continues a --prompt_file or a --dataset_name. Give the same one again.")
    reason = "there is no prompt file or dataset"
    _note_unused(args, reason, False, "column_name", "dataset_max_samples", "run_partial_dataset")
    prompts = args.prompt or _DEFAULT_PROMPTS[: args.batch_size]
    if not sources:
        logger.info("There is no --prompt or --prompt_file (- is standard input), so built-in examples are decoded.")
    for number, prompt in enumerate(prompts, 1):
        require(prompt, f"{f'Prompt {number}' if len(prompts) > 1 else 'The prompt'} is empty. Give some text.")
        if os.path.splitext(prompt)[1] and os.path.isfile(prompt):
            logger.warning("The prompt is the text %r. To read that file, use --prompt_file.", prompt)
    if args.book_source:
        require(args.max_input_tokens > 0, "--book_source needs --max_input_tokens: the length of the prompt.")
        prompts = [read_book(args.max_input_tokens)]
    return PromptSet(
        InputRow(one, {"prompt": one}) for one in islice(cycle(prompts), max(len(prompts), args.batch_size))
    )


def _read_many(args: argparse.Namespace, flag: str, rules: Rules) -> PromptSet:
    require(not args.compare, f"--compare takes --prompt, not {flag}. For a whole file, use `gaudi-spec bench`.")
    require(not args.simulate_dyn_prompt, f"--simulate_dyn_prompt takes --prompt, not {flag}. Drop it.")
    _note_unused(args, f"{flag} is decoded once", args.run_partial_dataset, "n_iterations")
    limits = [args.dataset_max_samples] if args.dataset_max_samples > 0 else []
    if args.run_partial_dataset:
        limits.append((args.n_iterations or PARTIAL_BATCHES) * args.batch_size)
    template = None
    if args.prompt_template is not None:
        require(args.column_name is None, "--prompt_template names its own fields. Drop --column_name.")
        template = Template(unescape_stop(args.prompt_template))
    common: dict[str, Any] = {"template": template, "limit": min(limits, default=None), "rules": rules}
    if args.prompt_file is not None:
        choice = {"encoding": args.prompt_encoding, "sheet": args.prompt_sheet}
        return read_prompt_file(args.prompt_file, args.column_name, **choice, **common)
    choice = {"config": args.dataset_config, "split": args.dataset_split, "token": args.token}
    return read_dataset(args.dataset_name, args.column_name, **choice, **common)


def _note_unused(args: argparse.Namespace, reason: str, used: bool, *names: str) -> None:
    if not used and (unused := [name for name in names if getattr(args, name) not in (None, False, -1)]):
        logger.info("%s", not_needed(reason, *unused))
