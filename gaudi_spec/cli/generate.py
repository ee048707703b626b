"""`gaudi-spec generate`, which is also run_generation.py."""

from __future__ import annotations

import argparse

from gaudi_spec.cli import flags, sources, upstream
from gaudi_spec.cli.parser import Parser, whole_number
from gaudi_spec.gaudi.detect import prepare_environment
from gaudi_spec.host import launch
from gaudi_spec.host.files import user_path
from gaudi_spec.host.memory import importing
from gaudi_spec.jobs.job import Job, Search
from gaudi_spec.jobs.report import check_no_file_run, check_output_dir

_REPEATS = {"cpu": (0, 1), "hpu": (3, 5)}  # --warmup and --n_iterations; an HPU keeps upstream's


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --model_name_or_path MODEL [--assistant_model MODEL] [--prompt TEXT ...] [flags]"
    parser.junior_flags = upstream.OWN_FLAGS
    sources.add_source_arguments(parser)
    flags.add_model_arguments(parser)
    flags.add_decoding_arguments(parser)
    flags.add_drafting_arguments(parser)

    add = parser.add_argument_group("measuring").add_argument
    add("--compare", action="store_true", help="also decode without drafts, and compare texts and times")
    add("--output_dir", metavar="FOLDER", help="write results.json there, and a file's generations.jsonl")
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
    prompts = None
    if launch.is_leader():  # the other ranks only execute its steps
        prompts = sources.read_prompts(args)
        if job.output_dir is not None:
            check_output_dir(job.output_dir)
            if isinstance(prompts, list):
                check_no_file_run(job.output_dir)

    # torch takes seconds to import, and reads the environment prepared above.
    with importing():
        from gaudi_spec.jobs.execute import execute, follow

    if prompts is None:
        follow(job)
    else:
        execute(job, prompts, device)
    return 0


def read_job(args: argparse.Namespace, device: str) -> Job:
    warmup, iterations = _REPEATS[device]
    lengths = tuple(args.simulate_dyn_prompt or ())
    return Job(
        model_name_or_path=args.model_name_or_path,
        assistant_model=args.assistant_model,
        options=flags.load_options(args),
        settings=flags.decoding_settings(args),
        search=Search(args.num_beams, args.penalty_alpha or 0.0, tuple(args.force_words or ())),
        bad_words=tuple(args.bad_words or ()),
        use_chat_template=args.use_chat_template or args.system_prompt is not None,
        system_prompt=args.system_prompt,
        max_input_tokens=max(args.max_input_tokens, 0),
        batch_size=args.batch_size,
        num_return_sequences=args.num_return_sequences,
        warmup=warmup if args.warmup is None else args.warmup,
        n_iterations=args.n_iterations or max(iterations, len(lengths)),
        simulate_dyn_prompt=lengths,
        compare=args.compare,
        output_dir=None if args.output_dir is None else user_path(args.output_dir),
        resume=args.resume,
    )
