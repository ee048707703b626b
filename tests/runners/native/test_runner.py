"""Whatever a caller does, the kernels get only what they can handle."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gaudi_spec.errors import InputError
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.native import library
from tests.runners.native.rig import build, read, start, text

IDS = text(40)


@pytest.mark.parametrize(
    "window",
    [
        Window(2, 0, [1], 1),
        Window(-1, 0, [1], 1),
        Window(0, -1, [1], 1),
        Window(0, 299, [1, 2], 1),
        Window(0, 256, [1], 1),  # in the cache, but past the table of positions
        Window(0, 0, [257], 1),
        Window(0, 0, [-1], 1),
        Window(0, 0, [1, float("nan"), 2], 1),
        Window(0, 0, [], 0),
        Window(0, 0, [1], 2),
        Window(0, 0, [1] * 65, 1),
    ],
)
def test_window_outside_the_model_or_the_cache_is_refused(window):
    with pytest.raises(ValueError):
        start(build("gpt2"), rows=2, capacity=300).step([window])


def test_closed_or_unreserved_runner_refuses_steps():
    runner = start(build("smollm2"))
    for rows, capacity in ((0, 10), (1, -5), (2**31, 1)):
        with pytest.raises(InputError, match="cannot have"):
            runner.reserve(rows, capacity)
        with pytest.raises(ValueError, match="outside"):
            runner.step([Window(0, 0, [1], 1)])
    runner.close()
    with pytest.raises(InputError, match="closed"):
        runner.reserve(1, 10)


def test_threads_may_share_a_runner_and_the_pool():
    model = build("smollm2")
    runners = [start(model, "int8", threads=threads, rows=2) for threads in (2, 3)]
    expected = read(runners[0], IDS)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda job: read(runners[job // 2], IDS, 1, row=job % 2), range(4))
        assert all(torch.equal(logits, expected) for logits in results)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_has_its_own_pool_and_cache():
    runner = start(build("smollm2"), threads=2)
    expected = read(runner, IDS)
    child = os.fork()
    if not child:
        same = False
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            same = (read(runner, IDS, begin=20).numpy() == expected[20:].numpy()).all()
            read(runner, text(40, seed=1))
        finally:
            os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(read(runner, IDS, begin=20), expected[20:])


def test_step_can_be_interrupted_midway_and_taken_again(monkeypatch):
    runner = start(build("smollm2"), "int8", threads=2)
    expected, replay, reached = read(runner, IDS), runner._library._c.replay, []

    def interrupted(*arguments):
        reached.append(replay(*arguments))
        if len(reached) == 3:
            raise KeyboardInterrupt
        return reached[-1]

    monkeypatch.setattr(library, "_SEGMENT_SECONDS", 0)
    monkeypatch.setattr(runner._library._c, "replay", interrupted)
    with pytest.raises(KeyboardInterrupt):
        runner.step([Window(0, 20, text(9, seed=1), 1)])
    assert reached[-1] < len(runner._program._ops) / 2
    assert torch.equal(read(runner, IDS, begin=20), expected[20:])


def test_idle_workers_sleep():
    read(start(build("smollm2"), threads=4), IDS)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.1
