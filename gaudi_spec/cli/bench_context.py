"""`gaudi-spec bench context`: the benchmark's race, on prompts of growing length."""

from __future__ import annotations

import argparse

from gaudi_spec.bench.workload import long_cases, read_text
from gaudi_spec.cli import bench
from gaudi_spec.cli.parser import Parser, whole_number
from gaudi_spec.host import launch

_LENGTHS = (250, 1000, 4000)


def add_arguments(parser: Parser) -> None:
    group = parser.add_argument_group("prompts")
    bench.add_text_arguments(group)
    group.add_argument(
        "--lengths",
        nargs="+",
        type=whole_number(1, 1 << 20),
        metavar="N",
        help=f"of the text, in tokens (default: those of {', '.join(map(str, _LENGTHS))} that the context holds)",
    )
    bench.add_race_arguments(parser, past="off, as the prompts overlap")
    parser.set_defaults(batch_size=1, past_answers=False)


def run(args: argparse.Namespace) -> int:
    text = read_text(args.text_file, args.prompt_encoding, max(args.lengths or _LENGTHS)) if launch.is_leader() else ""

    def lengths(context: int) -> list[int]:
        fitting = [length for length in _LENGTHS if length + args.max_new_tokens < 0.98 * context]  # and a template
        return sorted({*(args.lengths or fitting or [context // 4])})

    return bench.compare(args, lambda prompts: long_cases(text, prompts.tokenizer, lengths(prompts.max_context)))
