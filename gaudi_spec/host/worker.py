"""Native work that cannot be interrupted, on a thread that its caller can walk away from."""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_NICER = 10
_abandoned: set[futures.Future[Any]] = set()


class BoundedWorker:
    """Its thread ends when it is dropped. Only Linux has a clock and a priority for each thread: elsewhere it waits."""

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(1, "bounded")
        self._thread = self._pool.submit(threading.current_thread).result()

    def run(self, work: Callable[[], _Result], seconds: float) -> _Result:
        """Raises `TimeoutError` after so much processor time. The work then goes on at a low priority."""
        if sys.platform != "linux":
            return work()
        clock = time.pthread_getcpuclockid(self._thread.ident or 0)
        end, future = time.clock_gettime(clock) + seconds, self._pool.submit(work)
        while (left := end - time.clock_gettime(clock)) > 0:
            with suppress(futures.TimeoutError):
                return future.result(max(left, seconds / 10))
        thread = self._thread.native_id or 0
        os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICER)
        _abandoned.add(future)
        future.add_done_callback(_abandoned.discard)
        raise TimeoutError


def outwait_abandoned() -> None:
    """Called before more such work is taken on, or it could pile up without end."""
    futures.wait(_abandoned.copy())
