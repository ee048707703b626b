"""Two real DeepSpeed ranks on loopback, forked from a process that has the slow imports done."""

import multiprocessing
import os
import pickle
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

from tests.gaudi import rig

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["transformers.models.llama.modeling_llama", "deepspeed", "gaudi_spec.jobs.execute"])


class Outcome(NamedTuple):
    code: int
    result: Any
    output: str
    ended: float  # by `time.monotonic`, which processes share


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def shared_memory():
    return {path.name for path in Path("/dev/shm").iterdir()}


def insert_card(upstream=False):
    """DeepSpeed stays on gloo, whose sum becomes one operation that a graph can record, as hccl's is."""
    rig.insert_card(upstream)
    import torch
    from habana_frameworks.clock import clock

    clock.thread_time = float  # nothing reads it here
    all_reduce = torch.distributed.all_reduce

    @torch.library.custom_op("standin::all_reduce", mutates_args=["tensor"])
    def recorded(tensor: torch.Tensor) -> None:
        all_reduce(tensor)

    torch.distributed.all_reduce = lambda tensor, **_: recorded(tensor)


def on_two_ranks(folder, function, *arguments, timeout=300):
    """Call `function(rank, *arguments)` on each. No launcher watches them, so they must end by themselves."""
    shared = {"WORLD_SIZE": "2", "LOCAL_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    files = [(folder / f"rank{rank}.pickle", folder / f"rank{rank}.log") for rank in range(2)]
    processes = [
        _FORKS.Process(target=_rank, args=(rank, dict(os.environ) | shared, *files[rank], function, arguments))
        for rank in range(2)
    ]
    outcomes = []
    try:
        for process in processes:
            process.start()
        for process, (result, log) in zip(processes, files, strict=True):
            process.join(timeout)
            assert process.exitcode is not None, f"a rank hangs: {log.read_text()}"
            value = pickle.loads(result.read_bytes()) if result.exists() else None
            outcomes.append(Outcome(process.exitcode, value, log.read_text(), time.monotonic()))
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    return outcomes


def results_of(outcomes):
    assert [outcome.code for outcome in outcomes] == [0, 0], "\n".join(outcome.output for outcome in outcomes)
    return [outcome.result for outcome in outcomes]


def _rank(rank, environment, result, log, function, arguments):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    result.write_bytes(pickle.dumps(function(rank, *arguments)))
