"""How the ranks join, talk and decide together."""

from __future__ import annotations

import atexit
import functools
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.utils.deterministic

from gaudi_spec.errors import GaudiSpecError, first_line
from gaudi_spec.gaudi.parallel import register_hccl
from gaudi_spec.host import launch
from gaudi_spec.parallel import signals

log = logging.getLogger(__name__)

Result = TypeVar("Result")

GET_DEEPSPEED = {"hpu": "Run scripts/setup_gaudi.sh", "cpu": "Run: DS_BUILD_OPS=0 pip install deepspeed"}

_FRAME = 1024  # bytes; a round of a dozen rows fits in one
_HEADER = 8
# Followers wait here between requests and during downloads. They need no time-out: a rank that dies closes its sockets.
_FOREVER = timedelta(days=3650)
_PATIENCE_SECONDS = 20


class RankGroup:
    """Messages between the ranks' hosts. They have a gloo group of their own, apart from the model's collectives."""

    def __init__(self) -> None:
        self._hosts = dist.new_group(backend="gloo", timeout=_FOREVER)
        self.broken = False

    def send(self, message: object) -> None:
        """From rank 0 to all others: one broadcast, and a second for what does not fit in a frame."""
        body = pickle.dumps(message)
        data = bytearray((len(body).to_bytes(_HEADER, "little") + body).ljust(_FRAME, b"\0"))
        self._broadcast(memoryview(data)[:_FRAME])
        if len(data) > _FRAME:
            self._broadcast(memoryview(data)[_FRAME:])

    def receive(self) -> Any:
        frame = self._broadcast(memoryview(bytearray(_FRAME)))
        rest = int.from_bytes(frame[:_HEADER], "little") + _HEADER - _FRAME
        tail = self._broadcast(memoryview(bytearray(rest))) if rest > 0 else b""
        return pickle.loads(bytes(frame[_HEADER:]) + tail)

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        values = [value] * launch.world_size()
        with self.in_step():
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def agree(self, holds: bool, error: str | None = None) -> bool:
        """Whether something holds on every rank.

        `error` is what broke off this rank's steps. Ranks that did not meet it too wait for this one in the model's
        collectives, which nothing but this process's end can interrupt.
        """
        timer = threading.Timer(_PATIENCE_SECONDS, _give_up, [error])
        if error:
            timer.start()
        try:
            return all(self.gather(holds))
        finally:
            timer.cancel()

    def jointly(self, work: Callable[[], Result]) -> Result:
        """Do work that has no collectives on every rank. If one rank is refused, all are, with its message."""
        failure = None
        try:
            result = work()
        except GaudiSpecError as error:
            failure = error
        for rank, other in enumerate(self.gather(failure)):
            if other is not None:
                raise failure or type(other)(f"On rank {rank}: {other}")
        return result

    def in_turn(self, download: Callable[[], Result]) -> Result:
        """Rank 0 first, then one rank on each other machine, then the rest, who find the files in place."""
        own_turn = 0 if launch.is_leader() else 1 if launch.local_rank() == 0 else 2
        results: list[Result] = []
        for turn in range(3):
            self.jointly(lambda: results.append(download()) if turn == own_turn else None)  # noqa: B023 - run at once
        return results[0]

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Around collectives. A rank that leaves them halfway can never rejoin the others."""
        if self.broken:
            raise launch.RankLostError("The ranks are out of step since an earlier error. Start the job again.")
        try:
            yield
        except BaseException as error:
            self.broken = True
            if isinstance(error, RuntimeError) and "gloo" in str(error).lower():
                cause = "gave no answer in time" if "timed out" in str(error).lower() else "has stopped"
                raise launch.RankLostError(
                    f"Another rank {cause}, so rank {launch.rank()} stops too. "
                    "If that rank left no message, it was killed, most often for lack of memory."
                ) from None
            raise

    def _broadcast(self, data: memoryview) -> memoryview:
        with self.in_step():
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), src=0, group=self._hosts)
        return data


@functools.cache
def join(device: str) -> RankGroup:
    """Start hccl or gloo, unless the program has done so. Every rank must call this."""
    os.environ.setdefault("DS_ACCELERATOR", device)
    if sys.platform == "linux" and launch.local_world_size() == launch.world_size():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # gloo would listen on the machine's public address
    try:
        if device == "hpu":
            register_hccl()
        deepspeed = _import_deepspeed() if find_spec("deepspeed") else None
    except ImportError as error:
        raise GaudiSpecError(f"Several ranks need DeepSpeed: {first_line(error)} {GET_DEEPSPEED[device]}") from None
    started = dist.is_initialized()
    signals.install()
    try:
        if deepspeed:
            deepspeed.init_distributed(verbose=False)  # the accelerator names the backend
        elif not started:  # the families that we slice ourselves can do without it
            dist.init_process_group("hccl" if device == "hpu" else "gloo")
        group = RankGroup()
    except (RuntimeError, ValueError) as error:
        raise GaudiSpecError(
            f"Rank {launch.rank()} cannot reach the others: {first_line(error)} Check --master_addr and "
            "--master_port, and across machines set GLOO_SOCKET_IFNAME to the network that joins them."
        ) from None
    if not started:
        atexit.register(_leave, group)
    return group


def _import_deepspeed() -> Any:
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)  # it logs to standard output, on every rank
    if deepspeed.get_accelerator().device_name() == "cpu":
        # DeepSpeed 0.20's shared-memory reduction compiles for minutes, spins for ever on a rank that has died,
        # and never unlinks its 66 MB a rank.
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]
    # Habana's fork turns on deterministic mode, in which `torch.empty` writes every weight of a model built empty.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return deepspeed


def _give_up(error: str | None) -> None:
    log.error("Rank %d stops, since it failed and the others did not: %s", launch.rank(), error)
    os._exit(1)


def _leave(group: RankGroup) -> None:
    if dist.is_initialized() and not group.broken:
        dist.destroy_process_group()
