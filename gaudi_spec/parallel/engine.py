"""The engine under a launcher of several ranks. Rank 0 runs the loop, which knows nothing of the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from gaudi_spec.decoding.request import Request
from gaudi_spec.engine.base import Tokens
from gaudi_spec.engine.engine import Engine
from gaudi_spec.errors import require
from gaudi_spec.host import launch
from gaudi_spec.parallel.runner import ShardedRunner

Result = TypeVar("Result")


class ShardedEngine(Engine):
    """Either make the same calls on every rank, or use it on rank 0 alone while the others `follow`."""

    target: ShardedRunner

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Every rank returns the answer to rank 0's arguments."""
        return self.together(partial(super().generate, *args, **kwargs))

    def run(self, requests: Iterable[Request], *, batch_size: int = 1) -> Tokens:
        """Tokens come on rank 0. On the others the iterator is empty, and ends when rank 0's does."""
        if not launch.is_leader():
            self.target.serve()
            return
        with self.target.turn():
            yield from super().run(requests, batch_size=batch_size)

    def reserve(self, rows: int, capacity: int) -> None:
        self.together(partial(super().reserve, rows, capacity))

    def together(self, work: Callable[[], Result]) -> Result:
        """Rank 0 does the work, and every rank returns its result."""
        return self.target.together(work)

    def follow(self) -> None:
        """Execute rank 0's steps, however far apart they come, until it closes its engine."""
        require(not launch.is_leader(), "Rank 0 leads. Call follow() only on the other ranks.")
        self.target.serve(until_closed=True)
