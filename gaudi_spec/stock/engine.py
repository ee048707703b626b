"""The library's own unpatched `generate`, behind the engine's interface: optimum-habana's on an HPU.

It never drafts. It is the baseline on a Gaudi, the way to beam search, and the last resort.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice

from gaudi_spec.decoding.request import NO_TOKEN, Completion, Request, Token
from gaudi_spec.engine.arguments import check_batch_size
from gaudi_spec.engine.base import BaseEngine, Tokens
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.engine.statistics import Statistics
from gaudi_spec.errors import GaudiSpecError, InputError
from gaudi_spec.stock.batch import StockBatch, StockLibrary

_log = logging.getLogger(__name__)


class StockEngine(BaseEngine):
    """Decodes whole batches, one after another. `generate_kwargs` takes further arguments, such as `num_beams`."""

    def __init__(self, library: StockLibrary, prompts: PromptEncoder) -> None:
        self.model = library.model
        self.generate_kwargs = library.keywords
        self.prompts = prompts
        self.statistics = Statistics()
        self._library = library
        self._lock = threading.Lock()
        self._whole_runs: list[bool] = []

    @property
    def runner_name(self) -> str:
        return "stock"

    @property
    def descriptions(self) -> dict[str, str]:
        return {"Target": f"{str(self.model.dtype).removeprefix('torch.')}, the library's generate, without drafts"}

    def run(self, requests: Iterable[Request], *, batch_size: int = 1) -> Tokens:
        batch_size = check_batch_size(batch_size)
        if batch_size > 1 and not self._library.takes_batches:
            _log.info("The library may change this family's answers in a batch, so prompts are decoded one at a time.")
        with self._exclusive():
            self._whole_runs.append(False)
            for batch in _batches(requests, batch_size if self._library.takes_batches else 1):
                for token in StockBatch(self._library, batch, self.prompts).tokens():
                    if token.finish_reason:
                        self.statistics.add(token.completion)
                    yield token
            self._whole_runs[-1] = True

    @contextmanager
    def session(self, rows: int, capacity: int) -> Iterator[StockSession]:
        with self._exclusive():
            yield StockSession(self._library, self.prompts)

    def reserve(self, rows: int, capacity: int) -> None:
        """The library sizes its cache for each batch."""

    def reset(self) -> None:
        self.statistics = Statistics()

    def advice(self) -> str | None:
        return None

    def close(self) -> None:
        """Keeps FP8 measurements only if every run ended, so that a failed one does not replace good ones."""
        runs, self._whole_runs = self._whole_runs, []
        finish = self._library.finish
        if finish and runs and all(runs):
            finish()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise GaudiSpecError("This engine is already decoding. Finish or close the other stream.")
        try:
            yield
        finally:
            self._lock.release()


def _batches(requests: Iterable[Request], size: int) -> Iterator[Sequence[Request]]:
    """One call of `generate` has one set of settings."""
    for _, alike in groupby(requests, key=lambda request: request.settings):
        while batch := list(islice(alike, size)):
            yield batch


class StockSession:
    """A step decodes the whole of the request that has waited longest."""

    def __init__(self, library: StockLibrary, prompts: PromptEncoder) -> None:
        self._library, self._prompts = library, prompts
        self._waiting: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def cancel(self, request: Request | None = None) -> None:
        self._waiting = [other for other in self._waiting if request not in (None, other)]

    def advance(self) -> list[Token]:
        if not self._waiting:
            return []
        request = self._waiting.pop(0)
        try:
            return list(StockBatch(self._library, [request], self._prompts).tokens())
        except InputError as refusal:  # of this request's settings, which must not end the others
            completion = Completion(request, finish_reason="error", error=str(refusal))
            return [Token(completion, NO_TOKEN, "", "target", "error")]
