"""What a round of the Gaudi path asks of the host, measured on the tests' stand-in card.

    .venv-gaudi/bin/python scripts/gaudi_host_time.py

The time is this thread's CPU time outside the stand-in: our own Python, with numpy. It leaves out the bridge's time,
which only a card can show, and the tokenizer's unless --text is given. The assistant is right four times in five.
"""

import argparse
import logging
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.gaudi.rig import insert_card

COUNTS = ("operations", "launches", "uploads", "read_backs", "bytes_up", "bytes_down")
DECODING = {"greedy": {}, "top-p": {"do_sample": True, "temperature": 0.7, "top_p": 0.9}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vocabulary", type=int, default=1009, help="the host's work does not depend on it")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--drafts", type=int, default=3, help="-1 lets the pacer choose, for Llama 8B with 1B")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--text", action="store_true", help="turn the tokens into text too")
    args = parser.parse_args()
    insert_card()
    import habana_frameworks.torch  # noqa: F401
    import torch
    from habana_frameworks import meter
    from habana_frameworks.clock import clock

    import gaudi_spec
    from gaudi_spec.engine.prompts import PromptEncoder
    from tests.gaudi import pricing

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, pricing.Pricing(pricing.FITS["two-term"]).applied():
        folders = [
            pricing.save_model(Path(folder, name), name, acceptance, args.vocabulary)
            for name, acceptance in (("Llama-3-8B", 1), ("Llama-3.2-1B", 0.8))
        ]
        loaded = gaudi_spec.load(*folders, gaudi=gaudi_spec.GaudiOptions(use_hpu_graphs=True))
        loaded.assistant.weight_bytes //= 6
        prompts = loaded.prompts if args.text else PromptEncoder(None, 8192, (0,))
        engine = gaudi_spec.Engine(loaded.target, prompts, loaded.assistant, clock=clock.now)
        common = {
            "ignore_eos": True,
            "prompt_lookup": False,
            "num_assistant_tokens": None if args.drafts < 0 else args.drafts,
        }

        print("batch  decoding  host ms" + "".join(f"{key:>12}" for key in COUNTS))
        for batch in args.batch_sizes:
            for name, sampling in DECODING.items():
                with engine.session(batch, 256) as loop:
                    for ids in pricing.prompts(batch, 3):
                        loop.submit(prompts.request(ids, gaudi_spec.Settings(250, **common, **sampling)))
                    for _ in range(8):
                        loop.advance()
                    times, before = [], meter.counts.copy()
                    for _ in range(args.rounds):
                        began = clock.python_so_far()
                        loop.advance()
                        times.append(clock.python_so_far() - began)
                counts = "".join(f"{(meter.counts[key] - before[key]) / args.rounds:12.0f}" for key in COUNTS)
                print(f"{batch:5}  {name:8}{1000 * statistics.median(times):9.2f}{counts}", flush=True)


if __name__ == "__main__":
    main()
