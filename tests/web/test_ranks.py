import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
import torch

from gaudi_spec.cli import main
from gaudi_spec.loading import prepare as loading
from tests.parallel.ranks import free_port, on_two_ranks, results_of
from tests.support.tiny import greedy_reference, tiny_model, tiny_tokenizer
from tests.web.rig import Api, until

pytest.importorskip("fastapi")
pytestmark = pytest.mark.gaudi_env

PROMPTS = [[5, 6, 7], [40, 41, 42, 43, 44]]
TIME_OUT = 3  # seconds


def ask(api):
    stream = api.text(PROMPTS, max_tokens=24, stream=True, extra_body={"ignore_eos": True, "num_assistant_tokens": 3})
    return (choice for chunk in stream for choice in chunk.choices)


def texts(choices):
    answers = [""] * len(PROMPTS)
    for choice in choices:
        answers[choice.index] += choice.text
    return answers


def client(port, follower):
    def ready():
        with suppress(ConnectionRefusedError):
            return api.ask("/health")[0] == 200

    api = Api(f"http://127.0.0.1:{port}")
    until(ready)
    try:
        first = texts(ask(api))
        time.sleep(TIME_OUT + 1)
        second = ask(api)
    finally:  # as systemd ends a service: every process at once
        os.kill(int(follower.read_text()), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)
    return first, texts(second)


def serve(rank, target, assistant, port, follower):
    import deepspeed

    load = loading.Prepared.load

    def load_with_a_short_time_out(prepared):
        engine = load(prepared)
        for group in (torch.distributed.group.WORLD, deepspeed.InferenceEngine.inference_mp_group):
            torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=TIME_OUT), group)
        return engine

    loading.Prepared.load = load_with_a_short_time_out
    line = ["serve", "--model", target, "--assistant_model", assistant, "--served_model_name", "tiny"]
    line += ["--port", str(port), "--device", "cpu"]
    if rank:
        follower.write_text(str(os.getpid()))
        return main(line)
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(client, port, follower)
        return main(line), answers.result()


def test_two_ranks_serve_after_idling_past_the_collectives_time_out_and_drain(tmp_path, tiny_target, tiny_assistant):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    references = [greedy_reference(model, ids, 24) for ids in PROMPTS]
    expected = [tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd") for ids in references]
    outcomes = on_two_ranks(tmp_path, serve, tiny_target, tiny_assistant, free_port(), tmp_path / "follower")
    assert results_of(outcomes) == [(0, (expected, expected)), 0]
    assert "sharded over 2 ranks" in outcomes[0].output
