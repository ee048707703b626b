"""Races this checkout's assisted decoding against another's, such as the last release's, prompt by prompt.

    python scripts/against_checkout.py OTHER_CHECKOUT PROMPT_FILE MODEL ASSISTANT

Each runs at int8 in a process of its own, on the first two prompts of each category, and they take turns to go first.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from gaudi_spec.bench.workload import read_cases

# It uses only the public API, which every release has.
WORKER = """
import json, sys
import gaudi_spec

engine = gaudi_spec.load(*sys.argv[1:], quantize="int8")
engine.reserve(1, 2048)
for line in sys.stdin:
    engine.generate([0], max_new_tokens=2, num_assistant_tokens=1, prompt_lookup=False)  # pages the weights back in
    answer = engine.generate(json.loads(line), chat=True, max_new_tokens=128)
    print(json.dumps([answer.token_ids, answer.first_token_seconds, answer.decoding_seconds]), flush=True)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("checkout", "prompt_file", "model", "assistant"):
        parser.add_argument(name)
    args = parser.parse_args()
    folders = {"this": Path(__file__).resolve().parents[1], "other": Path(args.checkout).resolve()}
    answers: dict[str, list[tuple[list[int], float, float]]] = {name: [] for name in folders}
    with ExitStack() as stack:
        workers = {}
        for name, folder in folders.items():
            line = [sys.executable, "-c", WORKER, args.model, args.assistant]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            environment = os.environ | {"PYTHONPATH": str(folder)}
            workers[name] = stack.enter_context(subprocess.Popen(line, cwd=folder, env=environment, **pipes))

        def ask(name: str, prompt: object) -> tuple[list[int], float, float]:
            print(json.dumps(prompt), file=workers[name].stdin, flush=True)
            return json.loads(workers[name].stdout.readline())

        for name in workers:  # so that neither is timed while the other loads
            ask(name, "Say OK.")
        for number, case in enumerate(read_cases(args.prompt_file, None, 2)):
            for name in sorted(workers, reverse=bool(number % 2)):
                answers[name].append(ask(name, case.prompt))

    speeds = {}
    for name, runs in answers.items():
        speeds[name] = sum(len(ids) - 1 for ids, _, _ in runs) / sum(seconds for _, _, seconds in runs)
        first = sum(seconds for _, seconds, _ in runs) / len(runs)
        print(f"{name}: {speeds[name]:.2f} tokens/s, first token after {first:.2f} s")
    same = sum(ours[0] == theirs[0] for ours, theirs in zip(*answers.values(), strict=True))
    print(f"This over the other: {speeds['this'] / speeds['other']:.3f}x; {same} of {number + 1} answers identical.")


if __name__ == "__main__":
    main()
