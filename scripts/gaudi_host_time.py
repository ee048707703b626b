"""What a round of the Gaudi path asks of the host, measured on the tests' stand-in card.

    .venv-gaudi/bin/python scripts/gaudi_host_time.py

Time inside tensor operations and graph replays stands for the card's, and is left out. So is the cost of handing each
operation to the bridge, which only a card can show: the count of operations is given instead.
"""

import argparse
import ctypes
import platform
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.gaudi.rig import insert_card

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vocabulary", type=int, default=128_000)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    insert_card()
    if platform.libc_ver()[0] == "glibc":  # returning the card's tensors to the system would count as the host's time
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)

    import habana_frameworks.torch
    from habana_frameworks import card

    from gaudi_spec.decoding.settings import Settings
    from gaudi_spec.engine.engine import Engine
    from gaudi_spec.engine.prompts import PromptEncoder
    from gaudi_spec.gaudi.backend import GaudiBackend
    from gaudi_spec.gaudi_options import GaudiOptions
    from gaudi_spec.options import LoadOptions
    from tests.support.tiny import tiny_model, tiny_tokenizer

    assert habana_frameworks.lazy
    options = LoadOptions(gaudi=GaudiOptions(use_hpu_graphs=True))
    model = tiny_model(vocab_size=args.vocabulary, hidden_size=16, num_hidden_layers=1, head_dim=4).to("hpu")
    target, assistant = (GaudiBackend().from_model(model, options, "none", assistant=role) for role in (False, True))
    target.warm_up = assistant.warm_up = lambda: None  # the first rounds capture the shapes that are used
    prompts = PromptEncoder(tiny_tokenizer(), 256, (0,))
    engine = Engine(target, prompts, assistant)

    print("batch  decoding  host ms  operations  replays  read-backs  bytes up  bytes down")
    for batch in args.batch_sizes:
        for name, sampling in (("greedy", {}), ("sampled", {"do_sample": True, "temperature": 0.7})):
            settings = Settings(200, ignore_eos=True, num_assistant_tokens=args.drafts, prompt_lookup=False, **sampling)
            with engine.session(batch, 256) as loop:
                for row in range(batch):
                    loop.submit(prompts.request([row + 1, 5, 6], settings))
                for _ in range(batch + 2):  # the prompts, then two rounds
                    loop.advance()
                times, start = [], card.counts.copy()
                for _ in range(args.rounds):
                    began, on_card = time.perf_counter(), card.counts["seconds"]
                    loop.advance()
                    times.append(time.perf_counter() - began - (card.counts["seconds"] - on_card))
            spent = card.counts - start
            widths = {"operations": 12, "replays": 9, "read_backs": 12, "bytes_up": 10, "bytes_down": 12}
            counts = "".join(f"{spent[key] / args.rounds:{width}.0f}" for key, width in widths.items())
            print(f"{batch:5}  {name:8}{1000 * statistics.median(times):9.2f}{counts}", flush=True)


if __name__ == "__main__":
    main()
