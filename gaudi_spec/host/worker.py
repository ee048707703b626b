"""Native work that cannot be interrupted, on a thread that its caller can walk away from."""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import TypeVar

_Result = TypeVar("_Result")
_LOWEST = 19


class BoundedWorker:
    """Its thread ends when it is dropped. Only Linux has a clock and a priority for each thread: elsewhere it waits."""

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(1, "bounded")
        self._thread = self._pool.submit(threading.current_thread).result()

    def run(self, work: Callable[[], _Result], seconds: float) -> _Result:
        """Raises `TimeoutError` after so much processor time. The work then goes on at the lowest priority."""
        if sys.platform != "linux":
            return work()
        clock = time.pthread_getcpuclockid(self._thread.ident or 0)
        end, future = time.clock_gettime(clock) + seconds, self._pool.submit(work)
        while (left := end - time.clock_gettime(clock)) > 0:
            with suppress(futures.TimeoutError):
                return future.result(max(left, seconds / 10))
        os.setpriority(os.PRIO_PROCESS, self._thread.native_id or 0, _LOWEST)
        raise TimeoutError
