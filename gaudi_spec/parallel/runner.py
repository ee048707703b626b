"""A runner whose every call is made on all ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor

from gaudi_spec.errors import GaudiSpecError, first_line
from gaudi_spec.host import launch
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.parallel.group import RankGroup
from gaudi_spec.runners.base import Pass, Path, Runner, Window
from gaudi_spec.runners.queue import Queue

Result = TypeVar("Result")

_SHARED = ("name", "vocab_size", "max_context", "traits", "weight_bytes")


class ShardedRunner(Runner):
    """On rank 0, broadcasts each call and makes it on its own shard. The other ranks `serve` those calls.

    Only rank 0 reads a clock, draws noise or looks at logits, so the ranks have nothing to disagree about.
    """

    def __init__(self, shard: Runner, group: RankGroup, checkpoint: Checkpoint | None = None) -> None:
        for name in _SHARED:
            setattr(self, name, getattr(shard, name))
        self.shard = shard
        self.group = group
        self.checkpoint = checkpoint  # if the model was read from one
        self._turns = 0  # open on rank 0, one inside another
        self._closed = False

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"{self.shard.description}, sharded over {launch.world_size()} ranks"

    @property
    def compilations(self) -> int:  # type: ignore[override]
        return self.shard.compilations

    @property
    def queue(self) -> Queue | None:
        """Rank 0's own. What runs there beside the steps has no collectives."""
        return self.shard.queue

    def together(self, work: Callable[[], Result]) -> Result:
        """Called on every rank. Rank 0 does the work while the others serve it, and all get its result or its error."""
        if not launch.is_leader():
            return self.serve()
        with self.turn() as results:
            results.append(work())
        return results[0]

    @contextmanager
    def turn(self) -> Iterator[list[Any]]:
        """On rank 0: the time for which the other ranks `serve`. They return what is put in the list."""
        results: list[Any] = []
        ending: tuple[str, Any] | None = None
        self._turns += 1
        try:
            yield results
        except GeneratorExit:  # the reader of a stream has seen enough
            raise
        except GaudiSpecError as error:
            ending = ("raise", error)
            raise
        except BaseException as error:
            ending = ("raise", launch.RankLostError(f"Rank 0 has stopped: {first_line(error)}"))
            raise
        finally:
            self._turns -= 1
            if not (self._turns or self.group.broken or self._closed):
                self.group.send(ending or ("return", results[0] if results else None))

    def serve(self, until_closed: bool = False) -> Any:
        """On the other ranks: execute rank 0's calls until its turn ends, or until it closes this runner."""
        while not self._closed:
            action, value = self.group.receive()
            if action not in ("return", "raise"):
                self._execute(action, *value)
            elif not until_closed:
                if action == "raise":
                    raise value
                return value
        if not until_closed:
            raise launch.RankLostError("Rank 0 has closed the model. Make the same calls on every rank.")
        return None

    def cache_bytes(self, rows: int, capacity: int) -> int:
        return self.shard.cache_bytes(rows, capacity)

    def reusable(self, row: int, length: int) -> int:
        return self.shard.reusable(row, length)

    def free_device_memory(self) -> int | None:
        return self.shard.free_device_memory()

    def size(self, widths: Sequence[int]) -> int:
        return self.shard.size(widths)

    def _passes(self, windows: Sequence[Window]) -> list[Pass]:
        return self.shard._passes(windows)

    def launch(self, step: Pass, tape: Tensor, drafted: Tensor | None) -> tuple[Tensor, Tensor]:
        """The other ranks get the placeholders from here, and their tokens from rank 0's card."""
        with self._announced("launch_alone", step):
            return self.shard.launch(step, tape, drafted)

    def warm_up(self) -> None:
        self._call("warm_up")

    def close(self) -> None:
        if self._closed:
            return
        if self.group.broken:
            self._closed = True  # closing the shard would save FP8 measurements of a run that failed
        elif launch.is_leader():
            self._call("close")
        else:
            self.serve(until_closed=True)

    def _allocate(self, rows: int, capacity: int) -> None:
        self._call("reserve", rows, capacity)

    def _step(self, windows: Sequence[Window]) -> Tensor:
        return self._call("step", list(windows))

    def _keep(self, paths: Sequence[Path]) -> None:
        self._call("keep", list(paths))

    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        self._call("copy_prefix", source, row, length)

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._announced(method, *arguments):
            return self._execute(method, *arguments)

    @contextmanager
    def _announced(self, method: str, *arguments: Any) -> Iterator[None]:
        """Have the other ranks make this call on their shards."""
        if not launch.is_leader():
            raise GaudiSpecError("Only rank 0 drives the model. On the other ranks, call engine.follow().")
        if self._closed:
            raise GaudiSpecError("The model has been closed. Load it again.")
        with self.group.in_step():
            self.group.send((method, arguments))
            yield

    def _execute(self, method: str, *arguments: Any) -> Any:
        self._closed = method == "close"
        with self.group.in_step():
            return getattr(self.shard, method)(*arguments)
