"""Measures `gaudi-spec serve`. Needs the serve extra and the openai package.

    python scripts/measure_server.py speed  --model MODEL [flags of both serve and generate]
    python scripts/measure_server.py memory --model MODEL [flags of serve]
    python scripts/measure_server.py prefill --model MODEL [flags of serve]

`speed` gives one client's tokens a second over the command line's, interleaved. `memory` gives the server's resident
memory over 1,000 requests from 32 clients, of which a quarter leave early and a quarter are malformed. `prefill`
sends long prompts, in turns alone and beside a stream, and gives their first token's time and the stream's longest gap.
"""

import argparse
import io
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import openai
import psutil

from gaudi_spec import cli

PROMPTS = [
    "def merge_sorted(first, second):",
    "The history of the printing press begins",
    "To make a good omelette,",
    "Photosynthesis is the process",
    "Once upon a time, in a small village,",
    "import json\n\nclass Config:",
]


@contextmanager
def served(flags: list[str]) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    line = [sys.executable, "-m", "gaudi_spec", "serve", *flags, "--port", "0", "--served_model_name", "model"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server:
        try:
            for message in server.stderr or ():
                print(message, end="", file=sys.stderr)
                if url := re.search(r"http://\S+/v1", message):
                    # The log has a line for each request, and the server would wait at a full pipe.
                    threading.Thread(target=list, args=[server.stderr], daemon=True).start()
                    yield openai.OpenAI(base_url=url[0], api_key="none", max_retries=0), psutil.Process(server.pid)
                    return
            sys.exit("The server did not start.")
        finally:
            server.terminate()


def complete(client: openai.OpenAI, prompt: str | list[int], tokens: int, **fields: Any) -> Any:
    return client.completions.create(
        model="model", prompt=prompt, max_tokens=tokens, extra_body={"ignore_eos": True}, **fields
    )


def command_line_speed(flags: list[str], prompt: str, tokens: int) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        job = ["--prompt", prompt, "--max_new_tokens", str(tokens), "--output_dir", folder, "--log_level", "warning"]
        if code := cli.main(["generate", *flags, *job]):
            sys.exit(code)
        return json.loads(Path(folder, "results.json").read_bytes())["throughput"]


def client_speed(client: openai.OpenAI, prompt: str, tokens: int, stream: bool) -> float:
    began = time.perf_counter()
    list(complete(client, prompt, tokens, temperature=0, stream=stream))
    return tokens / (time.perf_counter() - began)


def measure_speed(flags: list[str], tokens: int, rounds: int) -> None:
    ratios: dict[str, list[float]] = {"whole": [], "streamed": []}
    with served(flags) as (client, _):
        for stream in (False, True):  # the client's first calls import and build much
            client_speed(client, "Hello", 4, stream)
        for turn in range(rounds):
            prompt = PROMPTS[turn % len(PROMPTS)]
            before, after = ("whole", "streamed") if turn % 2 else ("streamed", "whole")
            speeds = {before: client_speed(client, prompt, tokens, before == "streamed")}
            speeds["command line"] = command_line_speed(flags, prompt, tokens)
            speeds[after] = client_speed(client, prompt, tokens, after == "streamed")
            print(", ".join(f"{name} {speed:.1f}" for name, speed in sorted(speeds.items())), "tokens/second")
            for name, values in ratios.items():
                values.append(speeds[name] / speeds["command line"])
    for name, values in ratios.items():
        print(f"{name}: {statistics.median(values):.2f}x the command line ({min(values):.2f} to {max(values):.2f})")


def measure_memory(flags: list[str], tokens: int) -> None:
    def one(number: int) -> None:
        prompt, fields = f"{number} {PROMPTS[number % len(PROMPTS)]}", {"seed": number, "logprobs": 2}
        if number % 4 == 0:
            complete(client, prompt, tokens, **fields)
        elif number % 4 == 1:
            list(complete(client, prompt, tokens, stream=True, **fields))
        elif number % 4 == 2:
            with complete(client, prompt, 4 * tokens, stream=True, **fields) as chunks:
                next(chunks)
        else:
            with suppress(openai.BadRequestError):
                complete(client, prompt, -1)

    with served(flags) as (client, server), ThreadPoolExecutor(32) as clients:
        for done in range(100, 1001, 100):
            list(clients.map(one, range(done - 100, done)))
            print(f"{done:5} requests: {server.memory_info().rss / 2**20:.1f} MiB")


def measure_prefill(flags: list[str], length: int, rounds: int) -> None:
    def first_token_seconds() -> float:
        began = time.perf_counter()
        complete(client, random.choices(range(100, 300), k=length), 1)  # new ids, so that nothing is cached
        return time.perf_counter() - began

    def listen(chunks: Iterator[Any], done: threading.Event) -> float:
        times = [time.perf_counter()]
        while not done.is_set() and next(chunks, None):
            times.append(time.perf_counter())
        return max(later - earlier for earlier, later in pairwise(times))

    ratios, gaps = [], []
    with served(flags) as (client, _), ThreadPoolExecutor(1) as listener:
        client_speed(client, "Hello", 4, stream=True)
        for turn in range(rounds):
            alone, done = first_token_seconds(), threading.Event()
            with complete(client, PROMPTS[turn % len(PROMPTS)], length, temperature=0, stream=True) as chunks:
                next(chunks)
                gap = listener.submit(listen, chunks, done)
                beside = first_token_seconds()
                done.set()
                gaps.append(gap.result())
            ratios.append(beside / alone)
            print(f"alone {alone:.1f} s, beside a stream {beside:.1f} s; its longest gap {gaps[-1]:.2f} s")
    print(f"The first token comes {statistics.median(ratios):.2f}x later, and the longest gap is {max(gaps):.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("what", choices=("speed", "memory", "prefill"))
    parser.add_argument("--tokens", type=int, default=64, help="new tokens a request (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=len(PROMPTS), help="not for memory (default: %(default)s)")
    parser.add_argument("--prompt_tokens", type=int, default=1500, help="for prefill (default: %(default)s)")
    args, flags = parser.parse_known_args()
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)  # the client on /v1/completions
    if args.what == "speed":
        measure_speed(flags, args.tokens, args.rounds)
    elif args.what == "prefill":
        measure_prefill(flags, args.prompt_tokens, args.rounds)
    else:
        measure_memory(flags, args.tokens)


if __name__ == "__main__":
    main()
