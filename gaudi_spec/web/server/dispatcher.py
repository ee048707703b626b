"""Hands requests from the HTTP thread to the loop, and tokens back."""

from __future__ import annotations

import gc
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from gaudi_spec.apis.errors import ApiError
from gaudi_spec.decoding.request import Completion, Request, Token
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.host.memory import give_back_memory
from gaudi_spec.web.server.errors import shutting_down
from gaudi_spec.web.server.metrics import Metrics

if TYPE_CHECKING:
    from gaudi_spec.engine.base import BaseEngine, Session
    from gaudi_spec.prefixes.store import PrefixStore

logger = logging.getLogger(__name__)

_NAP_SECONDS = 0.5  # on some systems a signal does not end a wait
_ROUNDS_FOR_ADVICE = 500


@dataclass(eq=False)
class Order:
    """The sequences of one HTTP request. `deliver` gets all their tokens, unless an error ends them first."""

    requests: Sequence[Request]
    deliver: Callable[[list[Token] | ApiError], None]
    streamed: bool  # deliver after each round; otherwise once, which spares the HTTP thread
    cancelled: bool = False
    arrived: float = field(default_factory=time.perf_counter)
    first_token: float | None = None  # when it came
    unfinished: dict[Request, Completion | None] = field(default_factory=dict)
    undelivered: list[Token] = field(default_factory=list)


class Dispatcher:
    """`run` is the one thread that touches the engine. Any thread may call the other methods."""

    def __init__(
        self, engine: BaseEngine, rows: int, capacity: int, max_queue: int, store: PrefixStore | None = None
    ) -> None:
        """It closes the engine's `store` when it stops."""
        self.metrics = Metrics()
        self.most_sequences = rows + max_queue
        self._engine, self._rows, self._capacity = engine, rows, capacity
        self._store = store
        self._inbox: SimpleQueue[Order | None] = SimpleQueue()  # new and cancelled orders; None only wakes `run`
        self._orders: dict[Request, Order] = {}  # of the sequences in the loop
        self._lock = threading.Lock()
        self._admitted = 0  # sequences in the inbox or in the loop
        self._stopping = self._advised = False
        self._tidy_at = math.inf  # when, if the server is idle, the memory of past grammars goes back to the system
        self.metrics.running.set_function(lambda: min(self._admitted, rows))
        self.metrics.waiting.set_function(lambda: max(self._admitted - rows, 0))
        engine.reserve(rows, capacity)
        self._prove_alive()

    def check_room(self, sequences: int) -> None:
        if self._stopping:
            raise shutting_down()
        if sequences > self.most_sequences:
            most = f"this server takes at most {self.most_sequences} at once"
            raise ApiError(400, f"The request has {sequences:,} choices, and {most}. Split it.", param="n")
        if self._admitted + sequences > self.most_sequences:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")

    def submit(self, order: Order) -> None:
        with self._lock:
            self.check_room(len(order.requests))
            self._admitted += len(order.requests)
            order.unfinished = dict.fromkeys(order.requests)
            self._inbox.put(order)

    def cancel(self, order: Order) -> None:
        """Free the order's rows. Harmless once it has ended."""
        if order.unfinished:
            order.cancelled = True
            self._inbox.put(order)

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(None)

    def run(self) -> None:
        """A step that fails ends the requests in hand. The server goes on if the engine still decodes."""
        try:
            while not self._stopping:
                try:
                    with self._engine.session(self._rows, self._capacity) as loop:
                        self._decode(loop)
                except Exception as error:
                    failure = ApiError(500, "Decoding has failed. The server's log has the cause.")
                    for order in set(self._orders.values()):
                        self._fail(order, failure)
                    logger.error("Decoding has failed: %s", error, exc_info=not isinstance(error, GaudiSpecError))
                    self._prove_alive()
        finally:
            with self._lock:  # nothing is submitted after this
                self._stopping = True
            for order in {*self._orders.values(), *self._mail(wait=False)}:
                self._fail(order, shutting_down())
            if self._store:
                self._store.close()

    def _decode(self, loop: Session) -> None:
        while not self._stopping:
            self._take_orders(loop)
            if loop.busy:
                self._hand_out(loop.advance())
                if not loop.busy:
                    self._advise()
            elif time.perf_counter() > self._tidy_at:
                self._tidy_at = math.inf
                gc.collect()
                give_back_memory()

    def _take_orders(self, loop: Session) -> None:
        for order in self._mail(wait=not loop.busy):
            if order.cancelled:
                for request in list(order.unfinished):
                    loop.cancel(request)
                    self._end(order, request, "cancelled")
            else:
                self._orders |= dict.fromkeys(order.requests, order)
                for request in order.requests:
                    loop.submit(request)

    def _mail(self, *, wait: bool) -> Iterator[Order]:
        with suppress(Empty):
            while True:
                if order := self._inbox.get(wait, _NAP_SECONDS):
                    yield order
                wait = False

    def _hand_out(self, tokens: list[Token]) -> None:
        now = time.perf_counter()
        orders = dict.fromkeys(self._orders[token.request] for token in tokens)
        for token in tokens:
            order = self._orders[token.request]
            order.undelivered.append(token)
            if order.unfinished[token.request] is None:
                order.unfinished[token.request] = token.completion
                order.first_token = order.first_token or now
                self.metrics.first_token.observe(now - order.arrived)
            if token.finish_reason:
                self._engine.statistics.add(token.completion)
                self._end(order, token.request, token.finish_reason)
        for order in orders:
            if not order.unfinished:
                self.metrics.duration.observe(now - order.arrived)
            if order.streamed or not order.unfinished:
                ready, order.undelivered = order.undelivered, []
                order.deliver(ready)

    def _end(self, order: Order, request: Request, outcome: str) -> None:
        self._orders.pop(request, None)
        if request.matcher:
            self._tidy_at = time.perf_counter() + _NAP_SECONDS  # the HTTP thread has let go of it by then
        self.metrics.ended(order.unfinished.pop(request), outcome)
        with self._lock:
            self._admitted -= 1

    def _fail(self, order: Order, error: ApiError) -> None:
        for request in list(order.unfinished):
            self._end(order, request, "error")
        order.deliver(error)

    def _prove_alive(self) -> None:
        """Decode one token from an empty cache, or raise."""
        self._engine.reset()
        self._engine.generate([0], max_new_tokens=1)
        self._engine.reset()

    def _advise(self) -> None:
        if not self._advised and self._engine.statistics.rounds >= _ROUNDS_FOR_ADVICE:
            self._advised = True
            if advice := self._engine.advice():
                logger.warning("%s", advice)
