"""What a server's cores need of the pool, in counts. The speed itself cannot be tested on a small machine."""

import os
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers

from gaudi_spec.host.memory import allowed_cores
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.native import placement, program
from gaudi_spec.runners.native.arena import HUGE_PAGE, address, allocate
from gaudi_spec.runners.native.build import load_library
from gaudi_spec.runners.native.families import describe
from gaudi_spec.runners.native.packing import Layout, Packed
from gaudi_spec.runners.native.plan import record
from gaudi_spec.runners.native.runner import NativeRunner
from gaudi_spec.runners.native.team import Team
from gaudi_spec.runners.native.tensors import Tensors
from tests.runners.native.rig import build, read, reference, relative_error, start, text

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LONG = {"max_position_embeddings": 1024}
WHOLE_GROUPS = {"head_dim": 32, **LONG}


def llama_3_8b(layers, quantize):
    """On 56 threads, with a smaller vocabulary. Its weights are pages of zeros, which take no memory."""
    config = transformers.LlamaConfig(
        **LLAMA_3_8B, num_hidden_layers=layers, vocab_size=8192, max_position_embeddings=8192
    )
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    model = describe(config)
    plan = record(model, Tensors({name: torch.zeros(1).expand(x.shape) for name, x in shapes.items()}), quantize)
    runner = NativeRunner(model, plan, Packed(allocate(Layout(plan).nbytes)), load_library(), quantize, 56)
    runner.reserve(1, 4096)
    return runner


def tally(runner, width):
    load_library().take_tally()
    runner._program.run(load_library(), [Window(0, 4000 - width, [1] * width, width)])
    return load_library().take_tally()


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_layer_of_llama_3_8b_is_five_joins_of_at_least_112_pieces(quantize):
    one, two = (tally(llama_3_8b(layers, quantize), 1) for layers in (1, 2))
    assert two.joins - one.joins == 5 and two.fewest_pieces >= 112


def test_a_window_shares_its_two_norms_too():
    one, two = (tally(llama_3_8b(layers, "int8"), 8) for layers in (1, 2))
    assert two.joins - one.joins == 7


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama-3", WHOLE_GROUPS),
        ("qwen3", LONG | {"head_dim": 64}),
        ("mistral", WHOLE_GROUPS | {"sliding_window": 300}),
        ("gpt_oss", LONG),
    ],
)
def test_a_long_text_is_right_and_the_same_on_1_and_64_threads(name, changes):
    model, ids = build(name, **changes), text(600)
    for quantize in ("int8", "none"):
        alone, many = start(model, quantize, capacity=640), start(model, quantize, threads=64, capacity=640)
        many._program._team = Team(64, 1 << 40)
        expected = read(alone, ids)
        for at in range(0, 500, 50):
            many.step([Window(0, at, ids[at : at + 50], 0)])
        assert torch.equal(read(many, ids[:520], 7, begin=500), expected[500:520])
        assert torch.equal(read(many, ids[:530], 1, begin=520), expected[520:530])
    assert relative_error(expected, reference(model, ids)) < 1e-4


def test_a_tree_across_two_parts_of_the_context_gives_each_node_its_own_logits():
    model, ids = build("llama-3", **WHOLE_GROUPS), text(260)
    alone, many = start(model, "int8", capacity=300), start(model, "int8", threads=9, capacity=300)
    expected = read(alone, ids)
    read(many, ids[:253])
    tokens, parents = [ids[253], 7, ids[254], 8, *ids[255:258]], [-1, -1, 0, 1, 3, 4]
    logits = many.step([Window(0, 253, tokens, 7, parents=parents, drafts=6)])
    assert torch.equal(logits[[0, 2, 4, 5, 6]], expected[253:258])


@pytest.mark.parametrize("name", ["llama-3", "qwen3", "gemma-3", "phi-3", "gemma4-e2b"])
@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_followers_change_no_bit(name, quantize, monkeypatch):
    model = build(name, head_dim=32)
    joined = start(model, quantize, threads=3)
    assert sum(op.followers for op in joined._program._ops) >= 6
    monkeypatch.setattr(program, "count_followers", lambda plan: [0] * len(plan))
    assert torch.equal(read(joined, text(40), 13), read(start(model, quantize), text(40)))


class Machine:
    """A pass takes its work over the threads, and a join's time for each thread."""

    def __init__(self, work, threads=56, nbytes=80 << 20):
        self.now, self.work, self.used = 0, work, []
        self.team = Team(threads, nbytes, lambda: self.now)

    def run(self, widths):
        for width in widths:

            def step(threads, width=width):
                self.now += self.work * (3 + width) / threads + threads
                self.used.append(threads)

            self.team.run(width, width, step)
        return self.used[-1]


def test_a_small_model_takes_the_threads_that_pay_and_notices_a_change():
    machine = Machine(work=8)
    assert machine.run([1, 4, 4, 6] * 50) == 7
    assert machine.run([64]) == 56
    machine.work = 1000
    assert machine.run([4] * 4400) == 56
    assert min(machine.used) == 3


@pytest.mark.parametrize(("threads", "nbytes"), [(56, 8 << 30), (2, 1), (3, 1), (1, 1)])
def test_a_large_model_or_a_small_machine_tries_nothing(threads, nbytes):
    machine = Machine(1, threads, nbytes)
    machine.run([1] * 100)
    assert set(machine.used) == {threads}


@contextmanager
def only_on(cpus):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.skipif(len(allowed_cores()) < 2, reason="needs Linux and two cores")
def test_workers_keep_to_their_cores_and_leave_the_callers_free():
    cores, everything = allowed_cores(), os.sched_getaffinity(0)

    def pinned():
        tasks = set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}
        return {task: sorted(cpus) for task in tasks if (cpus := os.sched_getaffinity(task)) != everything}

    runner, seen = start(build("smollm2"), threads=len(cores)), []
    assert os.sched_getaffinity(0) == everything
    for own in cores[:2]:
        with only_on(own):
            read(runner, text(3))
        seen.append(pinned())
    # Other libraries in this process may have workers too, which stay where they were.
    moved = [task for task in seen[0] if seen[0][task] != seen[1][task]]
    assert [(seen[0][task], seen[1][task]) for task in moved] == [(cores[1], cores[0])]


def test_a_pool_of_fewer_threads_than_cores_is_not_pinned(monkeypatch):
    pinned, cores = [], [[0, 4], [1, 5], [2, 6], [3, 7]]
    monkeypatch.setattr(placement, "allowed_cores", lambda: cores)
    monkeypatch.setattr(load_library(), "pin", pinned.append)
    for threads in (1, 2, 8, 4):
        placement.pin_threads(load_library(), threads)
    assert pinned == [cores]


@pytest.mark.parametrize(
    ("policy", "cpus", "spread"), [("default", 3, True), ("bind:0", 3, False), ("default", 1, False)]
)
def test_weights_are_dealt_to_the_nodes_that_the_process_has_cores_on(policy, cpus, spread, tmp_path, monkeypatch):
    for cpu, node in enumerate((0, 2, 2, 3)):
        (tmp_path / f"cpu{cpu}/node{node}").mkdir(parents=True)
    (tmp_path / "maps").write_text(f"400000 {policy} file=python\n")
    monkeypatch.setattr(placement, "_CPUS", tmp_path)
    monkeypatch.setattr(placement, "_POLICIES", tmp_path / "maps")
    monkeypatch.setattr(placement, "allowed_cores", lambda: [[cpu] for cpu in range(cpus)])
    moves, weights = {}, allocate(35 * HUGE_PAGE + 1)
    monkeypatch.setattr(load_library(), "move_to_nodes", lambda *pair: not moves.update(zip(*pair, strict=True)))
    placement.spread_weights(load_library(), weights)
    pages = range(0, weights.nbytes, os.sysconf("SC_PAGE_SIZE")) if spread else ()
    assert moves == {address(weights) + at: (0, 2)[at // HUGE_PAGE % 2] for at in pages}


@pytest.mark.skipif(not allowed_cores(), reason="needs Linux")
def test_moving_pages_keeps_their_bytes_and_a_missing_node_is_refused():
    data = allocate(HUGE_PAGE)
    data[:] = 7
    pages, nodes = np.array([address(data)]), np.array(placement._nodes()[:1] or [0], np.int32)
    load_library().move_to_nodes(pages, nodes)  # many containers forbid it
    assert not load_library().move_to_nodes(pages, nodes + 5000) and (data == 7).all()
