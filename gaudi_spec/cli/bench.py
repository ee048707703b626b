"""`gaudi-spec bench`: how much faster drafts make this model on this machine, and which assistant is best."""

from __future__ import annotations

import argparse
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gaudi_spec.bench.workload import Case, read_cases
from gaudi_spec.cli import flags, hosting
from gaudi_spec.cli.parser import Parser, whole_number
from gaudi_spec.errors import require
from gaudi_spec.host import launch
from gaudi_spec.host.extras import how_to_install
from gaudi_spec.host.files import user_path
from gaudi_spec.host.terminal import harmless
from gaudi_spec.jobs import notes
from gaudi_spec.jobs.outputs import check_bench_dir
from gaudi_spec.loading.assistants import prepare_assistant

if TYPE_CHECKING:
    from gaudi_spec.bench.race import Contender
    from gaudi_spec.decoding.request import Request
    from gaudi_spec.engine.prompts import PromptEncoder

logger = logging.getLogger(__name__)

Peers = Callable[[], Sequence["Contender[Sequence[Request]]"]]

_RECORDED = ("model_name_or_path", "prompt_file", "column_name", "per_category", "text_file", "batch_size", "repeats")


def add_arguments(parser: Parser) -> None:
    parser.epilog = "`gaudi-spec --help` lists the other modes of bench."
    group = parser.add_argument_group("prompts")
    add_prompt_arguments(group)
    group.add_argument(
        "--batch_size", type=whole_number(1), default=1, metavar="N", help="decoded at once (default: 1)"
    )
    add_race_arguments(parser, past="with lookup; given, each drafter is also measured without them")


def add_prompt_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--prompt_file", metavar="FILE", help="Spec-Bench, HumanEval or any prompt file (default: a built-in set)")
    add("--column_name", metavar="NAME", help="the file's field that holds the prompt, if it is not obvious")
    add("--prompt_encoding", metavar="NAME", help="the file's encoding, if it is not UTF-8 or UTF-16")
    add("--per_category", type=whole_number(1), metavar="N", help="take only the first N prompts of each category")


def add_text_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument("--text_file", metavar="FILE", help="a long text (default: Python's own help texts)")
    group.add_argument("--prompt_encoding", metavar="NAME", help="the file's encoding, if it is not UTF-8 or UTF-16")


def add_race_arguments(parser: Parser, past: str) -> None:
    """`past` describes the mode's default for past answers."""
    flags.add_model_arguments(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add("--rivals", nargs="+", default=[], metavar="MODEL", help="more assistants, to rank against --assistant_model")
    add(
        "--use_chat_template",
        action=argparse.BooleanOptionalAction,
        help="wrap prompts in the chat template (default: if the model has one)",
    )
    add("--repeats", type=whole_number(1), default=1, metavar="N", help="passes over the prompts (default: 1)")
    add("--output_dir", metavar="FOLDER", help="write bench.md, bench.json and bench.png there")
    flags.add_decoding_arguments(parser)
    flags.add_drafting_arguments(parser, past=past)
    hosting.add_gaudi_arguments(parser)
    parser.set_defaults(max_new_tokens=128, ignore_eos=False)


def run(args: argparse.Namespace, peers: Peers = list) -> int:
    """`peers` loads further contenders, such as other engines."""
    cases = []
    if launch.is_leader():
        cases = read_cases(args.prompt_file, args.column_name, args.per_category, args.prompt_encoding)
        require(
            len(cases) >= args.batch_size,
            f"--batch_size {args.batch_size} needs as many prompts, not {len(cases)}. Give a larger --prompt_file.",
        )
    return compare(args, lambda _: cases, peers)


def compare(args: argparse.Namespace, cases: Callable[[PromptEncoder], Sequence[Case]], peers: Peers = list) -> int:
    options, settings = flags.load_options(args), flags.decoding_settings(args)
    assistants = list(dict.fromkeys(filter(None, [args.assistant_model, *args.rivals])))
    require(settings.max_new_tokens > 1, "Decoding is timed from the first token on. Raise --max_new_tokens.")
    require(
        settings.num_assistant_tokens != 0 and (assistants or settings.prompt_lookup is not False),
        "Nothing would draft, so there is nothing to compare. Give --assistant_model or --prompt_lookup.",
    )
    if not launch.is_leader():
        hosting.prepare(args, None).load_follower().follow()
        return 0
    folder = args.output_dir and user_path(args.output_dir)
    if folder:
        check_bench_dir(folder)
    prepared = hosting.prepare(args, None, lookup=bool(settings.prompt_lookup or not assistants))
    unneeded = notes.unneeded_options(options, next(iter(assistants), None), prepared.options.device, prepared.runner)
    for message in (*unneeded, *notes.unneeded_sampling(settings)):
        logger.info("%s", message)

    from gaudi_spec.bench import machine, plan, report

    chat = bool(prepared.prompts.tokenizer.chat_template) if args.use_chat_template is None else args.use_chat_template
    batches = plan.make_batches(
        cases(prepared.prompts), prepared.prompts, settings, chat=chat, batch_size=args.batch_size
    )
    recorded = asdict(settings) | options.record() | {"use_chat_template": chat, "assistants": assistants}
    recorded |= {name: getattr(args, name, None) for name in _RECORDED}
    found = {name: prepare_assistant(name, prepared.target, prepared.choice) for name in assistants}
    helpers = {name: helper for name, helper in found.items() if helper}

    results, facts = [], None
    with contextlib.closing(plan.load_benchmark(hosting.load(prepared), helpers, batches)) as benchmark:
        try:
            benchmark.contenders.extend(peers())
            for result in benchmark.run(batches, args.repeats, prepared.options.device):
                results.append(result)
            facts = machine.describe(benchmark.engines[0], prepared.options)
        finally:  # Ctrl-C keeps what was measured
            depths = benchmark.acceptance_by_depth()
            if results and folder:
                folder.mkdir(parents=True, exist_ok=True)
                report.write(folder, results, recorded, facts, depths)
            if results:
                print(harmless(report.table(results, facts, depths)))
        for advice in benchmark.advice():
            logger.warning("%s", advice)
    if folder and find_spec("matplotlib"):
        report.draw(folder / "bench.png", results, f"{args.model_name_or_path}: {facts['runner']}")
    elif folder:
        logger.warning("The chart needs matplotlib, so it is left out. %s", how_to_install("bench"))
    return 0
