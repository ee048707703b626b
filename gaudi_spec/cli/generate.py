"""`gaudi-spec generate`, which is also run_generation.py."""

from __future__ import annotations

import argparse
from dataclasses import replace

from gaudi_spec.cli import flags, sources, upstream
from gaudi_spec.cli.parser import Parser, whole_number
from gaudi_spec.decoding.settings import RAW_LENGTH, ROOM
from gaudi_spec.gaudi.detect import prepare_environment
from gaudi_spec.host import launch
from gaudi_spec.host.files import user_path
from gaudi_spec.host.memory import importing
from gaudi_spec.jobs.job import Job, Search
from gaudi_spec.jobs.journal import earlier_run
from gaudi_spec.jobs.outputs import check_outputs
from gaudi_spec.jobs.resume import Recipe
from gaudi_spec.workloads.rules import Rules

_REPEATS = {"cpu": (0, 1), "hpu": (3, 5)}  # --warmup and --n_iterations; an HPU keeps upstream's


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --model_name_or_path MODEL [--assistant_model MODEL] [--prompt TEXT ...] [flags]"
    parser.junior_flags = upstream.OWN_FLAGS
    sources.add_source_arguments(parser)
    flags.add_model_arguments(parser)
    flags.add_decoding_arguments(
        parser, f"{RAW_LENGTH} for a raw --prompt or with --ignore_eos, else {ROOM}", "for a raw --prompt only"
    )
    flags.add_drafting_arguments(parser)

    add = parser.add_argument_group("measuring").add_argument
    add("--compare", action="store_true", help="also decode without drafts, and compare texts and times")
    add("--output_dir", metavar="FOLDER", help="write results.json there, and a file's generations.jsonl")
    add(
        "--output_file", metavar="FILE", help="write the rows with their answers: .csv, .tsv, .xlsx, .parquet or .jsonl"
    )
    add("--warmup", type=whole_number(0), metavar="N", help="untimed iterations (default: 0 on a CPU, 3 on an HPU)")
    add("--n_iterations", type=whole_number(1), metavar="N", help="timed ones (default: 1 on a CPU, 5 on an HPU)")
    lengths = whole_number(1, 2**24)
    add("--simulate_dyn_prompt", type=lengths, nargs="*", metavar="N", help="prompt lengths for the iterations in turn")
    sources.add_dataset_arguments(parser)

    add = parser.add_argument_group("constraints and other searches").add_argument
    add("--bad_words", nargs="+", action="extend", metavar="WORD", help="words that may not be generated")
    add("--num_beams", type=whole_number(1, 1024), default=1, metavar="N", help="beam search, without drafts")
    add("--force_words", nargs="+", action="extend", metavar="WORD", help="words that a beam search must generate")
    add("--penalty_alpha", type=float, metavar="X", help="contrastive search, with --top_k; without drafts")
    upstream.add_gaudi_arguments(parser)
    upstream.add_inert_arguments(parser)


def run(args: argparse.Namespace) -> int:
    upstream.check_refused(args)
    device = prepare_environment(flags.load_options(args))
    job = read_job(args, device)
    upstream.note_unnecessary(args)
    rows, earlier = None, None
    if launch.is_leader():  # the other ranks only execute its steps
        if job.from_file and job.output_dir is not None and (earlier := earlier_run(job.output_dir, resume=job.resume)):
            job = _as_it_began(job, args, earlier)
        rows = sources.read_prompts(args, job.rules)
        check_outputs(job, rows, None if args.prompt_file is None else user_path(args.prompt_file))

    # torch takes seconds to import, and reads the environment prepared above.
    with importing():
        from gaudi_spec.jobs.execute import execute, follow

    if rows is None:
        follow(job)
    else:
        execute(job, rows, device, earlier)
    return 0


def read_job(args: argparse.Namespace, device: str) -> Job:
    warmup, iterations = _REPEATS[device]
    lengths = tuple(args.simulate_dyn_prompt or ())
    table = None if args.output_file is None else user_path(args.output_file)
    folder = table.with_name(f"{table.name}.run") if table and table.name else table
    # Only upstream's benchmark, a bare --prompt, has upstream's defaults. Any other answer goes to its end.
    chat = args.use_chat_template or args.system_prompt is not None
    constrained = args.json_schema is not None or args.regex or args.choices
    raw = not (sources.from_file(args) or chat or constrained)
    endless = raw or (args.ignore_eos and not constrained)
    length = args.max_new_tokens or (RAW_LENGTH if endless else args.max_context or ROOM)
    ending = {"max_new_tokens": length, "ignore_eos": raw if args.ignore_eos is None else args.ignore_eos}
    return Job(
        model_name_or_path=args.model_name_or_path,
        assistant_model=args.assistant_model,
        options=flags.load_options(args),
        settings=flags.decoding_settings(argparse.Namespace(**vars(args) | ending)),
        search=Search(args.num_beams, args.penalty_alpha or 0.0, tuple(args.force_words or ())),
        bad_words=tuple(args.bad_words or ()),
        use_chat_template=chat,
        system_prompt=args.system_prompt,
        max_input_tokens=max(args.max_input_tokens, 0),
        batch_size=args.batch_size,
        num_return_sequences=args.num_return_sequences,
        warmup=warmup if args.warmup is None else args.warmup,
        n_iterations=args.n_iterations or max(iterations, len(lengths)),
        simulate_dyn_prompt=lengths,
        compare=args.compare,
        output_dir=folder if args.output_dir is None else user_path(args.output_dir),
        resume=args.resume,
        output_file=table,
        from_file=sources.from_file(args),
        default_length=args.max_new_tokens is None and not endless,
    )


def _as_it_began(job: Job, args: argparse.Namespace, earlier: Recipe) -> Job:
    """Where the command leaves a default that releases have changed, the run keeps its own."""
    left = [name for name in ("max_new_tokens", "ignore_eos") if getattr(args, name) is None]
    settings = replace(job.settings, **{name: earlier.settings[name] for name in left if name in earlier.settings})
    options = replace(job.options, parse_special_tokens=True) if earlier.rules == Rules.ONE_FIELD else job.options
    if earlier.settings.get("runner") == "stock" and options.runner == "auto":  # a later release may have another
        options = replace(options, runner="stock")
    default_length = job.default_length and earlier.default_length
    return replace(job, settings=settings, options=options, rules=earlier.rules, default_length=default_length)
