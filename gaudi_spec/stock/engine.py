"""The library's own unpatched `generate`, behind the engine's interface: optimum-habana's on an HPU.

It never drafts. It is the baseline on a Gaudi, the way to beam search, and the home of models whose state cannot be
rolled back.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from gaudi_spec.decoding.request import Request, Token
from gaudi_spec.engine.arguments import check_batch_size
from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.engine.statistics import Statistics
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.stock.batch import Batch, Library


class StockEngine(BaseEngine):
    """Decodes whole batches, one after another. `generate_kwargs` takes further arguments, such as `num_beams`."""

    def __init__(self, library: Library, prompts: PromptEncoder) -> None:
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

    def run(self, requests: Iterable[Request], *, batch_size: int = 1) -> Iterator[Token]:
        batch_size = check_batch_size(batch_size)
        if not self._lock.acquire(blocking=False):
            raise GaudiSpecError("This engine is already decoding. Finish or close the other stream.")
        self._whole_runs.append(False)
        try:
            for batch in _batches(requests, batch_size):
                for token in Batch(self._library, batch, self.prompts).tokens():
                    if token.finish_reason:
                        self.statistics.add(token.completion)
                    yield token
            self._whole_runs[-1] = True
        finally:
            self._lock.release()

    def session(self, rows: int, capacity: int) -> Any:
        raise GaudiSpecError(
            "The stock runner decodes whole batches, so requests cannot come and go. "
            "Use --runner torch, or a model that it takes."
        )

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


def _batches(requests: Iterable[Request], size: int) -> Iterator[Sequence[Request]]:
    """One call of `generate` has one set of settings."""
    for _, alike in groupby(requests, key=lambda request: request.settings):
        while batch := list(islice(alike, size)):
            yield batch
