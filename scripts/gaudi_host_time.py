"""What a round of the Gaudi path asks of the host, measured on the tests' stand-in card.

    .venv-gaudi/bin/python scripts/gaudi_host_time.py

Each case is decoded twice. The second time, the card's answers come from a recording of the first, so the thread's CPU
time is our own Python's, with numpy. It leaves out the bridge's time, which only a card can show, and the tokenizer's
unless --text is given. The assistant is right four times in five.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.gaudi.rig import insert_card

COUNTS = ("operations", "launches", "uploads", "read_backs", "bytes_up", "bytes_down")
DECODING = {"greedy": {}, "top-p": {"do_sample": True, "temperature": 0.7, "top_p": 0.9}}


class Recording:
    """The results of the functions that it wraps: noted until `rewind`, and from then on given back."""

    def __init__(self) -> None:
        self._results: list = []
        self._replay: Callable | None = None

    def rewind(self) -> None:
        self._replay = iter(self._results).__next__

    def wrap(self, function: Callable) -> Callable:
        def call(*arguments):
            if self._replay:
                return self._replay()
            self._results.append(result := function(*arguments))
            return result

        return call

    def wrap_fetch(self, fetch: Callable) -> Callable:
        return self.wrap(lambda tensor: fetch(tensor)().copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--drafts", type=int, default=3, help="-1 lets the planner choose, for Llama 8B with 1B")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--text", action="store_true", help="turn the tokens into text too")
    args = parser.parse_args()
    insert_card()
    import habana_frameworks.torch  # noqa: F401
    import torch

    import gaudi_spec
    from tests.gaudi import pricing

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, pricing.Pricing().applied() as priced:
        priced.follow(pricing.steady_record(0.8))
        folders = [pricing.save_model(Path(folder, name), name) for name in ("Llama-3-8B", pricing.ASSISTANT)]
        loaded = gaudi_spec.load(*folders, gaudi=gaudi_spec.GaudiOptions(use_hpu_graphs=True))
        loaded.assistant.weight_bytes //= 6
        common = {"ignore_eos": True, "prompt_lookup": False, "seed": 0}
        common["num_assistant_tokens"] = None if args.drafts < 0 else args.drafts

        print("batch  decoding  host ms" + "".join(f"{key:>12}" for key in COUNTS))
        for batch in args.batch_sizes:
            loaded.reserve(batch, 256)
            for name, sampling in DECODING.items():
                seconds, counts = measure(loaded, batch, gaudi_spec.Settings(250, **common, **sampling), args)
                spent = "".join(f"{counts[key] / args.rounds:12.0f}" for key in COUNTS)
                print(f"{batch:5}  {name:8}{1000 * seconds:9.2f}{spent}", flush=True)


def measure(loaded, batch: int, settings, args: argparse.Namespace) -> tuple[float, dict]:
    """A round's median time, and the counts of all rounds."""
    from habana_frameworks import meter
    from habana_frameworks.clock import clock
    from torch.overrides import _pop_mode_temporarily

    import gaudi_spec
    from gaudi_spec.engine.prompts import PromptEncoder
    from tests.gaudi import pricing

    recording, prompts = Recording(), loaded.prompts if args.text else PromptEncoder(None, 8192, (0,))

    def decode() -> tuple[float, dict]:
        engine = gaudi_spec.Engine(loaded.target, prompts, loaded.assistant, clock=recording.wrap(clock.now))
        with engine.session(batch, 256) as loop:
            for ids in pricing.prompts(batch, 3):
                loop.submit(prompts.request(ids, settings))
            for _ in range(10):
                loop.advance()
            times, before = [], meter.counts.copy()
            for _ in range(args.rounds):
                began = time.thread_time()
                loop.advance()
                times.append(time.thread_time() - began)
        return statistics.median(times), meter.counts - before

    with ExitStack() as patches:
        for queue in (loaded.target.queue, loaded.assistant.queue):
            for name in ("send", "run", "fetch", "compilations"):
                wrap = recording.wrap_fetch if name == "fetch" else recording.wrap
                patches.enter_context(mock.patch.object(queue, name, wrap(getattr(queue, name))))
        _, counts = decode()
        recording.rewind()
        with _pop_mode_temporarily():  # the stand-in's own
            return decode()[0], counts


if __name__ == "__main__":
    main()
