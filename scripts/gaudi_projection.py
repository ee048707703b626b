"""Projects speeds on a Gaudi 2 from the simulated clock of the tests' stand-in card. Nothing here is a measurement.

    python scripts/gaudi_projection.py record pair.json TARGET ASSISTANT     a real pair's ranks, on this machine
    .venv-gaudi/bin/python scripts/gaudi_projection.py decoding pair.json    our speed over optimum-habana's generate

`clock` holds that generate to its published speeds, `drafters` projects trained drafters, and `warm-up` the start.
docs/gaudi-round.md has the inputs.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))
from gaudi_spec.bench.measurements import FORMAT_VERSION, read_measurements
from gaudi_spec.errors import GaudiSpecError, require
from gaudi_spec.host.files import write_text
from tests.gaudi.rig import insert_card

# Tokens a second in optimum-habana's CI on Gaudi 2: bf16, 100 new tokens.
PUBLISHED = [
    ("Llama-3-8B", 1, 129),
    ("CodeLlama-34B", 1, 32.6),
    ("Llama-2-7B", 1, 141),
    ("Mistral-7B", 1, 135),
    ("Llama-2-7B", 512, 12808),
    ("Llama-2-70B", 1, 64),
]
CASES = {  # target, batch size, a steady acceptance in the place of the record, and the kind of trained drafter
    "decoding": [
        ("Llama-3-8B", 1, None, None),
        ("Llama-3-70B", 1, None, None),
        ("Llama-3-8B", 32, None, None),
        ("Llama-3-8B", 1, 0.0, None),
        ("Llama-3-8B", 32, 0.0, None),
    ],
    # Held at every depth, these acceptances give the published tokens a round in chat and maths.
    "drafters": [
        *(("Llama-3-8B", 1, acceptance, "dflash") for acceptance in (0.77, 0.85, 0.0)),
        ("Llama-3-8B", 32, 0.77, "dflash"),
        *(("Llama-3-8B", 1, acceptance, "eagle3") for acceptance in (0.59, 0.87, 0.0)),
    ],
}
CACHES = [(1, 128), (8, 4096)]  # the README's command, and a server
PROMPT_TOKENS, NEW_TOKENS = 128, 250
TOP_P = 0.999  # any costs the same, and a sampled record has had its own cut


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("record").add_argument
    for name in ("file", "target", "assistant"):
        add(name)
    add("--quantize", default="none", help="the target's")
    add("--top_p", type=float, help="sample")
    add("--prompt_file", help="as for gaudi-spec bench")
    add("--per_category", type=int)
    for name in ("clock", "decoding", "drafters", "warm-up"):
        add = commands.add_parser(name).add_argument
        add(
            "file",
            nargs=None if name == "decoding" else "?",
            help="a record, or a doctor's report: it refits the clock",
        )
        add("--assumed", type=float, default=1, help="multiplies the prices that nobody has measured")
        if name in CASES:
            add("--cases", type=int, nargs="+", choices=range(len(CASES[name])), help="lines of the table")
    args = parser.parse_args()
    try:
        (record if args.command == "record" else simulate)(args)
    except GaudiSpecError as error:
        sys.exit(str(error))


def record(args: argparse.Namespace) -> None:
    from gaudi_spec.bench.ranks import record_ranks, same_tokenizer
    from gaudi_spec.bench.workload import read_cases
    from gaudi_spec.loading.prepare import prepare
    from gaudi_spec.options import LoadOptions
    from gaudi_spec.runners.trained import TrainedRunner

    require(Path(args.file).parent.is_dir(), f"The folder of {args.file} does not exist.")
    require(not Path(args.file).exists(), f"{args.file} exists. Delete it, or give another name.")
    prompts = [case.prompt for case in read_cases(args.prompt_file, None, args.per_category)]
    prepared = prepare(args.target, args.assistant, LoadOptions(quantize=args.quantize, assistant_quantize="none"))
    needed = "A record needs an assistant model with the target's tokenizer."
    require(same_tokenizer(prepared), needed)
    sampling = {"top_p": args.top_p, "top_k": 0, "temperature": 1.0, "seed": 0} if args.top_p else {}
    settings = {"max_new_tokens": 128, "num_assistant_tokens": 0, "do_sample": bool(sampling), **sampling}
    settings["repetition_penalty"] = 1.0  # a checkpoint may have its own, which a record would not follow
    with prepared.load() as engine:
        assistant = getattr(engine, "assistant", None)
        require(assistant and not isinstance(assistant, TrainedRunner), needed)
        answers = engine.generate(prompts, chat=bool(engine.tokenizer.chat_template), batch_size=13, **settings)
        ranks = record_ranks(assistant, answers)
    write_text(Path(args.file), json.dumps({"format_version": FORMAT_VERSION, "record": ranks}))
    print(f"{len(ranks['ranks'])} tokens, of which {ranks['ranks'].count(0)} were the assistant's first choice.")


def simulate(args: argparse.Namespace) -> None:
    measured = read_measurements(args.file) if args.file else {}
    require(
        args.command != "decoding" or measured.get("record"),
        f"{args.file} has no record. Run the doctor with an assistant model that has the target's tokenizer.",
    )
    insert_card()
    import habana_frameworks.torch  # noqa: F401
    import torch
    from habana_frameworks.clock import ASSUMED, clock, prices

    from gaudi_spec.gaudi.classes import adapt_transformers
    from tests.gaudi.drafter_pricing import DrafterPricing
    from tests.gaudi.pricing import Pricing
    from tests.gaudi.refit import refit

    vars(prices).update({name: args.assumed * getattr(prices, name) for name in ASSUMED})
    if "timings" in measured:
        vars(prices).update(fitted := refit(measured["timings"]))
        print("Refitted:", ", ".join(f"{name} {value:.3g}" for name, value in fitted.items()))
    torch.set_num_threads(1)  # the clock counts this thread's time
    logging.disable(logging.INFO)
    time.perf_counter = clock.now  # the engine's
    adapt_transformers()
    pricing = DrafterPricing() if args.command == "drafters" else Pricing()
    with tempfile.TemporaryDirectory() as name, nullcontext() if args.command == "warm-up" else pricing.applied():
        if cases := CASES.get(args.command):
            chosen = [cases[at] for at in args.cases or range(len(cases))]
            project(Path(name), chosen, pricing, measured.get("record"))
        else:
            (check_clock if args.command == "clock" else project_warm_up)(Path(name))


def check_clock(folder: Path) -> None:
    from tests.gaudi.pricing import upstream_speed

    print("optimum-habana  batch  published  simulated  error")
    for name, batch, published in PUBLISHED:
        speed = upstream_speed(folder, name, batch, 7, 100)
        print(f"{name:14}{batch:7}{published:11g}{speed:11.1f}{speed / published - 1:+7.0%}", flush=True)


def project(folder: Path, cases: list, pricing, pair: dict | None) -> None:
    from tests.gaudi.pricing import ASSISTANT, save_model, steady_record, upstream_speed

    print("target       batch  acceptance  upstream    ours  ratio  tokens  card's ms  launches  read-backs  (a round)")
    upstream, top_p = {}, TOP_P if pair and pair["sampled"] else None
    for name, batch, acceptance, kind in cases:
        if (name, batch) not in upstream:
            upstream[name, batch] = upstream_speed(folder, name, batch, PROMPT_TOKENS, NEW_TOKENS, top_p)
        pricing.follow(pair if acceptance is None else steady_record(acceptance))
        assistant = save_model(folder / ASSISTANT, ASSISTANT)
        with pricing.drafting(kind, assistant) if kind else nullcontext(assistant) as drafter:
            theirs, (ours, each) = upstream[name, batch], our_speed(folder, name, batch, drafter, top_p)
        accepted = "recorded" if acceptance is None else f"{acceptance:.0%}"
        print(
            f"{name:12}{batch:6}{accepted:>12}{theirs:10.1f}{ours:8.1f}{ours / theirs:7.2f}{each['tokens']:8.2f}"
            f"{1e3 * each['busy']:11.1f}{each['launches']:10.1f}{each['read_backs']:12.1f}  {kind or ''}",
            flush=True,
        )


def load(folder: Path, name: str, assistant: str):
    import gaudi_spec
    from tests.gaudi.pricing import ASSISTANT, SIZES, save_model

    engine = gaudi_spec.load(
        save_model(folder / name, name), assistant, gaudi=gaudi_spec.GaudiOptions(use_hpu_graphs=True)
    )
    for runner, size in ((engine.target, SIZES[name]), (engine.assistant, SIZES[ASSISTANT])):
        runner.weight_bytes = size.bytes_a_card
    return gaudi_spec.Engine(engine.target, engine.prompts, engine.assistant, engine.tokenizer)


def our_speed(folder: Path, name: str, batch: int, assistant: str, top_p: float | None) -> tuple[float, dict]:
    """Paced, with prefill, after a first answer. At batch 1, the answers go once round the models' cycle."""
    from habana_frameworks import meter
    from habana_frameworks.clock import clock, prices

    from tests.gaudi.pricing import CYCLE, SIZES, prompts

    settings = {"batch_size": batch, "max_new_tokens": NEW_TOKENS, "ignore_eos": True, "prompt_lookup": False}
    settings |= {"do_sample": True, "top_p": top_p, "top_k": 0, "seed": 0} if top_p else {"do_sample": False}
    with load(folder, name, assistant) as engine:
        if SIZES[name].cards > 1:  # one process stands for all the ranks
            launch = engine.target.launch
            engine.target.launch = lambda *arguments: clock.spend(prices.message) or launch(*arguments)
        engine.generate(prompts(batch, PROMPT_TOKENS, 5), **settings)
        began, busy, before = clock.now(), clock.card_busy, meter.counts.copy()
        shifts = range(0, len(CYCLE) - NEW_TOKENS, NEW_TOKENS) if batch == 1 else [0]
        answers = [one for at in shifts for one in engine.generate(prompts(batch, PROMPT_TOKENS, at), **settings)]
        seconds, rounds = clock.now() - began, sum(one.rounds for one in answers) / batch
    tokens = sum(len(one.token_ids) for one in answers)
    totals = {**(meter.counts - before), "tokens": tokens / batch, "busy": clock.card_busy - busy}
    return tokens / seconds, {key: total / rounds for key, total in totals.items()}


def project_warm_up(folder: Path) -> None:
    """Loads and warms up in lazy mode, and prices the graphs that this takes. torch.compile meets the same shapes."""
    from habana_frameworks.clock import prices

    from gaudi_spec.gaudi.compiling import DRAFTING_WIDTH
    from gaudi_spec.gaudi.launch import GraphLauncher
    from tests.gaudi.pricing import ASSISTANT, SIZES, save_model

    captured, capture = [], GraphLauncher._capture

    def noting(launcher, function, *arguments):
        captured.append((launcher.assistant, arguments[0]) if function is launcher.step else None)
        return capture(launcher, function, *arguments)

    print("rows  tokens  steps  others  HPU graphs, s  torch.compile, s  with --regional_compile, s")
    for rows, capacity in CACHES:
        captured.clear()
        with mock.patch.object(GraphLauncher, "_capture", noting):
            load(folder, "Llama-3-8B", save_model(folder / ASSISTANT, ASSISTANT)).reserve(rows, capacity)
        steps, others = list(filter(None, captured)), captured.count(None)
        graphs = len(steps) + prices.small_graph * others
        # To check them, an assistant's steps also run without graphs, in other recipes. So do two uncached passes.
        ungraphed = 2 + sum(assistant for assistant, _ in steps)
        whole = sum(assistant and shape.width <= DRAFTING_WIDTH for assistant, shape in steps)
        lazy = graphs * (prices.recipes + prices.capture) + ungraphed * prices.recipes
        compiled = (graphs + whole * (SIZES[ASSISTANT].layers - 1)) * prices.tracing
        print(
            f"{rows:4}{capacity:8}{len(steps):7}{others:8}{lazy:15.0f}{compiled:18.0f}{graphs * prices.tracing:28.0f}"
        )


if __name__ == "__main__":
    main()
