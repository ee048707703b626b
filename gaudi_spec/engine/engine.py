"""The public face of the loop: a loaded target with its drafters."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from gaudi_spec.card.sampler import sampler_for
from gaudi_spec.card.warm_up import warm_up_sampler
from gaudi_spec.decoding.drafter import Drafter, ModelDrafter
from gaudi_spec.decoding.loop import Loop
from gaudi_spec.decoding.planning.planner import Planner
from gaudi_spec.decoding.request import Request
from gaudi_spec.drafters.assistant import AssistantModel
from gaudi_spec.drafters.block import BlockDrafter
from gaudi_spec.drafters.bridge import choose_bridge
from gaudi_spec.drafters.excerpt import excerpt_limit
from gaudi_spec.drafters.forced import ForcedTokens
from gaudi_spec.drafters.lookup import PastAnswers, SuffixLookup
from gaudi_spec.drafters.recycled import RecycledTokens
from gaudi_spec.drafters.trained import TrainedDrafter
from gaudi_spec.engine.arguments import check_batch_size
from gaudi_spec.engine.base import BaseEngine, Tokens
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.engine.statistics import Statistics
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.host.memory import require_memory
from gaudi_spec.prefixes.store import PrefixStore
from gaudi_spec.runners.base import Runner
from gaudi_spec.runners.trained import TrainedRunner

_CAPACITY_STEP = 128
_locks: WeakKeyDictionary[Runner, threading.Lock] = WeakKeyDictionary()  # engines that share a target share its cache


class Engine(BaseEngine):
    """Made by `gaudi_spec.load`. One call runs at a time; a batch is the way to decode several prompts at once."""

    def __init__(
        self,
        target: Runner,
        prompts: PromptEncoder,
        assistant: Runner | None = None,
        assistant_tokenizer: Any = None,
        *,
        clock: Callable[[], float] = time.perf_counter,
        drafters: Sequence[Drafter] = (),
        lookup: bool = False,
    ) -> None:
        """`drafters` are weighed beside the usual ones. `lookup` is on by default with an assistant anyway."""
        self.target = target = assistant.target if isinstance(assistant, TrainedRunner) else target
        self.assistant = assistant
        self.prompts = replace(
            prompts, max_context=min(prompts.max_context, target.max_context), vocab_size=target.vocab_size
        )
        own_text = SuffixLookup(by_default=lookup or assistant is not None)
        self.recycled = RecycledTokens(own_text)
        free = [ForcedTokens(), own_text, PastAnswers(own_text), self.recycled]
        self._drafter: AssistantModel | None = None
        if isinstance(assistant, TrainedRunner):
            self._drafter = (BlockDrafter if assistant.spec.most_drafts else TrainedDrafter)(assistant)
        elif assistant:
            bridge = choose_bridge(prompts.tokenizer, assistant_tokenizer, target.vocab_size, assistant.vocab_size)
            limit = excerpt_limit(assistant, target)
            self._drafter = AssistantModel(assistant, target.vocab_size, bridge, limit)
        if self._drafter:
            self._drafter.clock = clock
        self._drafters = [*free, *filter(None, [self._drafter]), *drafters]
        self._clock = clock
        self._planner = Planner(target, self._drafters, clock)
        self._lock = _locks.setdefault(target, threading.Lock())
        self._mark = object()  # stands for this engine, without keeping it alive
        self._closed = False
        self._store: PrefixStore | None = None
        self.reset()

    @property
    def runner_name(self) -> str:
        return self.target.name

    @property
    def descriptions(self) -> dict[str, str]:
        runners = {"Target": self.target, "Assistant": self.assistant}
        return {role: runner.description for role, runner in runners.items() if runner}

    def run(self, requests: Iterable[Request], *, batch_size: int = 1) -> Tokens:
        """The committed tokens of all the requests, `batch_size` at a time. A finished row takes the next request.

        The caches grow to fit a list. An iterator is read as rows fall free, and needs `reserve` first.
        """
        batch_size = check_batch_size(batch_size)
        capacity = self.target.capacity
        if isinstance(requests, Sequence):
            batch_size = max(min(batch_size, len(requests)), 1)
            capacity = max((len(one.prompt_ids) + one.settings.max_new_tokens for one in requests), default=0)
        with self.session(batch_size, capacity) as loop:
            pending = iter(requests)
            while True:
                # A batch looks one request ahead, to know when it is the last.
                wanted = 0 if loop.closed else batch_size + (batch_size > 1) - loop.pending
                for request in (taken := list(islice(pending, wanted))):
                    loop.submit(request)
                loop.closed |= len(taken) < wanted
                if not loop.busy:
                    return
                self._require_open()
                for token in loop.advance():
                    if token.finish_reason:
                        self.statistics.add(token.completion)
                    yield token

    @contextmanager
    def session(self, rows: int, capacity: int) -> Iterator[Loop]:
        """The loop itself, for callers whose requests come and go, as a server's do."""
        self._require_open()
        if not self._lock.acquire(blocking=False):
            raise GaudiSpecError(
                "This model is already decoding. Finish or close the other stream, pass the prompts as one list, "
                "or load it once for each thread."
            )
        try:
            self._fit(rows, capacity)
            loop = self._loop  # `reset` replaces it
            loop.open(rows)
            exiting = sys.is_finalizing  # a stream left open at exit is closed after modules, this too, are emptied
            try:
                yield loop
            finally:
                if not exiting():
                    loop.cancel()
        finally:
            self._lock.release()

    def reserve(self, rows: int, capacity: int) -> None:
        """Make room for `rows` texts of `capacity` tokens, and compile what that needs, ahead of any timing."""
        with self.session(rows, capacity):
            pass

    def cache_bytes(self, rows: int, capacity: int) -> int:
        """What `reserve` takes, once the rows are full."""
        drafter = self._drafter
        drafting = drafter.runner.cache_bytes(rows, drafter.capacity(capacity)) if drafter else 0
        return self.target.cache_bytes(rows, capacity) + drafting

    def keep_prefixes(self, store: PrefixStore) -> None:
        """From now on prefixes outlive their rows, and `reset` too."""
        self._store = store
        if self._drafter:
            self._drafter.store = store
        self._forget_caches()

    def reset(self) -> None:
        """Start clean: no cached prefix, past answers, record of drafts or statistics. What steps cost is kept."""
        self.statistics = Statistics()
        self._planner.forget()
        for drafter in self._drafters:
            drafter.forget()
        if self._drafter:
            self._drafter.tries.clear()
            self._drafter.hits.clear()
        self._forget_caches()

    def advice(self) -> str | None:
        """Why the assistant did not pay in the latest run, or None if it did, or if it is too early to say."""
        return (self._drafter and self._drafter.warning()) or self._planner.advice()

    def acceptance_by_depth(self) -> list[float]:
        """Since `reset`: how often the assistant's first draft was right, its second after a right first, and so on."""
        model = self._drafter
        return [model.hits[depth] / model.tries[depth] for depth in range(len(model.tries))] if model else []

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            for runner in filter(None, (self.assistant, self.target)):
                runner.close()

    def _require_open(self) -> None:
        if self._closed:
            raise GaudiSpecError("This engine is closed. Load the model again.")

    def _fit(self, rows: int, capacity: int) -> None:
        """Grow the caches if they are too small. Growing empties them, so it is done by doubling."""
        target, largest = self.target, self.prompts.max_context
        capacity = min(max(capacity, 1), largest)
        if rows <= target.rows and capacity <= target.capacity:
            rows, capacity = target.rows, target.capacity
        else:
            doubled = 2 * target.capacity if rows <= target.rows else 0
            capacity = min(max(-(-capacity // _CAPACITY_STEP) * _CAPACITY_STEP, doubled), largest)
        capacities = {target: capacity}
        if self._drafter:
            capacities[self._drafter.runner] = self._drafter.capacity(capacity)
        stale = {
            runner: slots for runner, slots in capacities.items() if (runner.rows, runner.capacity) != (rows, slots)
        }
        if stale:
            growth = sum(_growth(runner, rows, slots) for runner, slots in stale.items())
            require_memory(growth, f"a cache of {rows} x {capacity} tokens", "lower --batch_size or --max_context")
        for runner in capacities:
            if runner in stale:
                runner.last_user = None
                runner.reserve(rows, stale[runner])
                runner.warm_up()
                drafter = None if runner is target else self._drafter
                warm_up_sampler(runner, drafter.choices if drafter else None, bool(drafter and drafter.drafts_blocks))
            if runner.last_user is not self._mark:
                self._forget_caches()
                runner.last_user = self._mark

    def _forget_caches(self) -> None:
        sampler = sampler_for(self.target)
        self._loop = Loop(self.target, self._planner, sampler, self.prompts.tokenizer, self._clock, self._store)
        for drafter in self._drafters:
            if isinstance(drafter, ModelDrafter):
                drafter.forget()


def _growth(runner: Runner, rows: int, capacity: int) -> int:
    """The host memory that a new cache adds. A device's memory is its runner's to check."""
    if runner.traits.accelerator:
        return 0
    return runner.cache_bytes(rows, capacity) - (runner.rows and runner.cache_bytes(runner.rows, runner.capacity))
