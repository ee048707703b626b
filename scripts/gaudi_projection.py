"""Projects speeds on a Gaudi 2 from the simulated clock of the tests' stand-in card. Nothing here is a measurement.

    .venv-gaudi/bin/python scripts/gaudi_projection.py

The first table checks the clock: optimum-habana's own `generate` against its published speeds. The second sets our
decoding against that `generate`. `--tables drafters` does the same with trained drafters.
docs/gaudi-round.md has the inputs.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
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
CASES = [  # target, batch size, the assistant's acceptance
    ("Llama-3-8B", 1, 0.8),
    ("Llama-3-8B", 1, 0.7),
    ("Llama-3-8B", 1, 0.0),
    ("Llama-3-8B", 32, 0.8),
    ("Llama-3-8B", 32, 0.0),
    ("Llama-3-70B", 1, 0.8),
    ("Llama-3-70B", 1, 0.0),
]
# The same, and the kind. Held at every depth, these acceptances give the published tokens a round in chat and maths.
DRAFTER_CASES = [
    *(("Llama-3-8B", 1, acceptance, "dflash") for acceptance in (0.77, 0.85, 0.0)),
    ("Llama-3-8B", 32, 0.77, "dflash"),
    *(("Llama-3-8B", 1, acceptance, "eagle3") for acceptance in (0.59, 0.87, 0.0)),
]
ASSISTANT = "Llama-3.2-1B"
MESSAGE = 150e-6  # for rank 0 to tell the other ranks of a step
SHARING = 100e-6  # and for its card to share the tokens, where they are not in the message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", help="another checkout of gaudi_spec to project")
    parser.add_argument("--fit", choices=["two-term", "bandwidth"], default="two-term")
    parser.add_argument("--tables", nargs="+", choices=["clock", "decoding", "drafters"], default=["clock", "decoding"])
    parser.add_argument("--cases", type=int, nargs="+", help="lines of the second or third table")
    parser.add_argument("--top_p", type=float, help="sample, on both sides")
    parser.add_argument("--prompt_tokens", type=int, default=128)
    parser.add_argument("--new_tokens", type=int, default=256)
    args = parser.parse_args()
    insert_card()
    import habana_frameworks.torch  # noqa: F401
    import torch
    from habana_frameworks.clock import clock

    from tests.gaudi.pricing import FITS, Pricing

    torch.set_num_threads(1)  # the clock counts this thread's time
    logging.disable(logging.INFO)
    time.perf_counter = clock.now  # the pacer's
    if args.source:
        sys.path.insert(0, args.source)
        allow_short_rope_tables()
    from gaudi_spec.gaudi.classes import adapt_transformers

    adapt_transformers()
    with tempfile.TemporaryDirectory() as folder:
        with Pricing(FITS[args.fit]).applied():
            if "clock" in args.tables:
                check_clock(Path(folder))
            if "decoding" in args.tables:
                project(Path(folder), CASES, args)
        if "drafters" in args.tables:
            from tests.gaudi.drafter_pricing import DrafterPricing

            with (pricing := DrafterPricing(FITS[args.fit])).applied():
                project(Path(folder), DRAFTER_CASES, args, pricing.drafting)


def allow_short_rope_tables() -> None:
    """The first release gives the fused kernel such a table in its self-check, which is not timed."""
    from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingHelperV2 as kernel

    def apply(states, cos, sin, positions, strict=kernel.apply):
        copies = -(-states.shape[2] // cos.shape[2])
        return strict(states, cos.repeat(1, 1, copies, 1), sin.repeat(1, 1, copies, 1), positions)

    kernel.apply = staticmethod(apply)


def check_clock(folder: Path) -> None:
    from tests.gaudi.pricing import upstream_speed

    print("optimum-habana  batch  published  simulated  error")
    for name, batch, published in PUBLISHED:
        speed = upstream_speed(folder, name, batch, 7, 100)
        print(f"{name:14}{batch:7}{published:11g}{speed:11.1f}{speed / published - 1:+7.0%}", flush=True)


def project(folder: Path, cases: list, args: argparse.Namespace, drafting: Callable | None = None) -> None:
    """`drafting` turns the assistant into a trained drafter of a case's kind."""
    from tests.gaudi.pricing import save_model, upstream_speed

    print("target       batch  acceptance  upstream    ours  ratio  launches  uploads  blocking  read-backs  (a round)")
    upstream = {}
    for name, batch, acceptance, *kind in (cases[index] for index in args.cases or range(len(cases))):
        if (name, batch) not in upstream:
            upstream[name, batch] = upstream_speed(folder, name, batch, args.prompt_tokens, args.new_tokens, args.top_p)
        assistant = save_model(folder / ASSISTANT, ASSISTANT, acceptance)
        with drafting(*kind, assistant) if drafting else nullcontext(assistant) as drafter:
            theirs, (ours, counts) = upstream[name, batch], our_speed(folder, name, batch, drafter, args)
        widths = {"launches": 10, "uploads": 9, "blocking_uploads": 10, "read_backs": 12}
        spent = "".join(f"{counts[key]:{width}.1f}" for key, width in widths.items())
        print(
            f"{name:12}{batch:6}{acceptance:12.0%}{theirs:10.1f}{ours:8.1f}{ours / theirs:7.2f}{spent}",
            *kind,
            flush=True,
        )


def our_speed(folder: Path, name: str, batch: int, assistant: str, args: argparse.Namespace) -> tuple[float, dict]:
    """Paced, with prefill, after a first answer. At batch 1, four answers go once round the models' cycle."""
    from habana_frameworks import meter
    from habana_frameworks.clock import clock

    import gaudi_spec
    from tests.gaudi.pricing import CYCLE, SIZES, prompts, save_model

    target = save_model(folder / name, name)
    settings = {"batch_size": batch, "max_new_tokens": args.new_tokens, "ignore_eos": True, "prompt_lookup": False}
    if args.top_p:
        settings |= {"do_sample": True, "top_p": args.top_p, "seed": 0}
    with gaudi_spec.load(target, assistant, gaudi=gaudi_spec.GaudiOptions(use_hpu_graphs=True)) as engine:
        for runner, size in ((engine.target, SIZES[name]), (engine.assistant, SIZES[ASSISTANT])):
            runner.weight_bytes = size.bytes_a_card
        engine = gaudi_spec.Engine(engine.target, engine.prompts, engine.assistant, engine.tokenizer)
        if SIZES[name].cards > 1:
            charge_for_messages(engine.target)
        engine.generate(prompts(batch, args.prompt_tokens, 5), **settings)
        began, before = clock.now(), meter.counts.copy()
        shifts = range(0, len(CYCLE), len(CYCLE) // 4) if batch == 1 else [0]
        answers = [
            one for shift in shifts for one in engine.generate(prompts(batch, args.prompt_tokens, shift), **settings)
        ]
        seconds, rounds = clock.now() - began, sum(one.rounds for one in answers) / batch
    spent = {key: (count - before[key]) / rounds for key, count in meter.counts.items()}
    return sum(len(one.token_ids) for one in answers) / seconds, spent


def charge_for_messages(runner) -> None:
    """One process stands for all the ranks."""
    from habana_frameworks.clock import clock

    method, seconds = ("launch", MESSAGE + SHARING) if hasattr(runner, "launch") else ("step", MESSAGE)
    step = getattr(runner, method)
    setattr(runner, method, lambda *arguments: clock.spend(seconds) or step(*arguments))


if __name__ == "__main__":
    main()
