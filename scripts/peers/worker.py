"""One peer of compare.py. It answers each line of JSON on its input with tokens, times and counts.

It imports nothing of gaudi_spec, since it may run in the peers' environment. Where a peer's own timing leaves work out
of the decoding time, such as its assistant's reading of the prompt, that stands in its favour.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

Decode = Callable[[list[int], int], dict[str, Any]]
_CONTEXT = 2048


def run(ids: list[int], first: float, rest: float, **counts: int) -> dict[str, Any]:
    return {"ids": ids, "first": first, "rest": rest, "counts": {"tokens": len(ids)} | counts}


def server_flags(program: str, setting: str, assistant: str, threads: int) -> list[object]:
    """llama.cpp and ik_llama.cpp spell drafting differently. Only the second has --run-time-repack, and gains by it."""
    usage = subprocess.run([program, "--help"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    drafts, _, confidence = setting.partition(":")
    flags: list[object]
    if "--run-time-repack" in usage.stdout + usage.stderr:
        flags = ["--run-time-repack"]
        lookup = ["--spec-type", "ngram-simple:ngram_size_n=3,ngram_size_m=4"]
        assisted = ["--spec-type", f"draft:n_max={drafts},p_min={confidence or 0.0}"]
        assisted += ["--model-draft", assistant, "--threads-draft", threads]
    else:
        flags = ["--log-verbosity", 1]
        lookup = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 4]
        assisted = ["--spec-type", "draft-simple", "--spec-draft-model", assistant, "--spec-draft-threads", threads]
        assisted += ["--spec-draft-n-max", drafts, "--spec-draft-p-min", confidence or 0]
    return flags + {"plain": [], "lookup": lookup}.get(setting, assisted)


@contextmanager
def llama_server(setting: str, target: str, assistant: str, threads: int, program: str) -> Iterator[Decode]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "--model", target, "--threads", threads, *server_flags(program, setting, assistant, threads)]
    command += ["--host", "127.0.0.1", "--port", port, "--ctx-size", _CONTEXT, "--parallel", 1, "--cache-ram", 0]
    words = list(map(str, command))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path: str, body: dict[str, Any] | None = None) -> Any:
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with direct.open(urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)) as response:
            return json.load(response)

    def decode(ids: list[int], limit: int) -> dict[str, Any]:
        question = {"prompt": ids, "n_predict": limit, "temperature": 0, "top_k": 1, "samplers": ["top_k"]}
        answer = ask("completion", question | {"cache_prompt": False, "return_tokens": True})
        # ik_llama.cpp gives no ids. Those of its text serve only to tell identical answers, and may miss some.
        new_ids = answer.get("tokens") or ask("tokenize", {"content": answer["content"]})["tokens"]
        times, tokens = answer["timings"], answer["tokens_predicted"]
        counts = {"tokens": tokens, "drafted": times.get("draft_n", 0), "accepted": times.get("draft_n_accepted", 0)}
        rounds = tokens - 1 - counts["accepted"]
        return run(new_ids, times["prompt_ms"] / 1000, times["predicted_ms"] / 1000, rounds=rounds, **counts)

    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        tempfile.TemporaryDirectory() as folder,  # for the llama.log that ik_llama.cpp leaves where it runs
        subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError):  # it is not listening yet, or still loading
                    ask("health")
                    break
                time.sleep(0.1)
            yield decode
        except OSError as error:
            log.seek(0)
            sys.exit(f"{''.join(log.readlines()[-20:])}{program} has failed: {error}")
        finally:
            server.terminate()


@contextmanager
def genai(setting: str, target: str, assistant: str, threads: int) -> Iterator[Decode]:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import numpy as np
    import openvino
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()  # with no prefix caching, which we do not get here either
    scheduler.max_num_batched_tokens = sys.maxsize
    options: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads, "scheduler_config": scheduler}
    drafting = {}
    if setting == "lookup":
        options["prompt_lookup"], drafting = True, {"num_assistant_tokens": 4, "max_ngram_size": 3}
    elif setting != "plain":
        options["draft_model"] = openvino_genai.draft_model(assistant, "CPU", INFERENCE_NUM_THREADS=threads)
        drafting = {"num_assistant_tokens": int(setting)}
    pipeline = openvino_genai.LLMPipeline(target, "CPU", **options)

    def decode(ids: list[int], limit: int) -> dict[str, Any]:
        began = time.perf_counter()
        result = pipeline.generate(openvino.Tensor(np.array([ids], np.int64)), max_new_tokens=limit, **drafting)
        seconds, first = time.perf_counter() - began, result.perf_metrics.get_ttft().mean / 1000
        rounds = len(result.perf_metrics.raw_metrics.m_batch_sizes) - 1
        return run(list(result.tokens[0]), first, seconds - first, rounds=rounds)

    yield decode


class Stopwatch:
    """A streamer. transformers sends it the prompt, and then each round's tokens."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def put(self, tokens: Any) -> None:
        self.marks.append(time.perf_counter())

    def end(self) -> None:
        pass


@contextmanager
def transformers(setting: str, target: str, assistant: str, threads: int) -> Iterator[Decode]:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    kind, dtype = setting.split(":")
    model = AutoModelForCausalLM.from_pretrained(target, dtype=dtype)
    helper = AutoModelForCausalLM.from_pretrained(assistant, dtype=dtype) if kind == "assisted" else None

    def decode(ids: list[int], limit: int) -> dict[str, Any]:
        watch, prompt = Stopwatch(), torch.tensor([ids])
        settings = {"do_sample": False, "max_new_tokens": limit, "attention_mask": torch.ones_like(prompt)}
        output = model.generate(prompt, assistant_model=helper, streamer=watch, **settings)
        began, first, last = watch.marks[0], watch.marks[1], watch.marks[-1]
        return run(output[0, len(ids) :].tolist(), first - began, last - first, rounds=len(watch.marks) - 2)

    yield decode


def main(engine: str, setting: str, target: str, assistant: str, threads: str, *program: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the engines print too
    opened = {"llama-server": llama_server, "genai": genai, "transformers": transformers}[engine]
    with opened(setting, target, assistant, int(threads), *program) as decode:
        for line in sys.stdin:
            print(json.dumps(decode(**json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
