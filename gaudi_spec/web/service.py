"""Runs a web application beside the thread that decodes, and ends the two together."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import uvicorn

from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.web.connections import PATIENCE_SECONDS, Connection, limited_connections
from gaudi_spec.web.listener import BACKLOG

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2  # for telling clients that their answers were cut short
_ACCEPTED_AT_ONCE = 16  # each takes a file before the limit on connections sees it


class EngineWorker(Protocol):
    """The only user of the engine."""

    def run(self) -> None:
        """Decode what the application asks for, until `stop`."""

    def stop(self) -> None:
        """Give up what is unfinished. Safe on any thread, and in a signal handler."""


class Service:
    """The worker keeps the thread that loaded the model, as devices and thread pools are set up per thread."""

    def __init__(
        self,
        app: Any,
        worker: EngineWorker,
        listener: socket.socket,
        drain_seconds: float,
        most_requests: int = 0,
        draining: asyncio.Event | None = None,
    ) -> None:
        """The worker holds up to `most_requests` at once. `draining` is set when no more connections are taken."""
        config = uvicorn.Config(
            app,
            http=limited_connections(most_requests),
            loop="asyncio",
            ws="none",
            backlog=_ACCEPTED_AT_ONCE,
            timeout_keep_alive=PATIENCE_SECONDS,
            log_config=None,
            log_level="error",  # or any client could fill the log with warnings about malformed HTTP
            access_log=False,
            server_header=False,
        )
        self._http = _Http(config, worker.stop, drain_seconds, draining or asyncio.Event())
        self._worker = worker
        self._listener = listener

    def run(self, announcement: str) -> None:
        """Serve until SIGTERM, Ctrl-C or `drain`. The announcement is logged once signals are handled."""
        thread = threading.Thread(target=self._serve_http, name="http", daemon=True)
        with _on_signals(self.drain):
            thread.start()
            logger.info("%s", announcement)
            try:
                self._worker.run()
                asked = self._http.should_exit
            finally:
                self._http.should_exit = True
                thread.join(_LAST_WORDS_SECONDS)
                self._http.hang_up()
                thread.join(_LAST_WORDS_SECONDS)
                self._http.force_exit = True
                thread.join(_LAST_WORDS_SECONDS)
        if not asked:
            raise GaudiSpecError("The web server has stopped by itself. The log above has the cause.")

    def drain(self) -> None:
        """Take no more connections, and finish the requests in hand. A second call does not wait for them."""
        if self._http.should_exit:
            self._worker.stop()
        self._http.should_exit = True

    def _serve_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._worker.stop()


class _Http(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, give_up: Callable[[], None], drain_seconds: float, draining: asyncio.Event
    ) -> None:
        super().__init__(config)
        self._give_up = give_up
        self._drain_seconds = drain_seconds
        self._draining = draining
        self._events: asyncio.AbstractEventLoop | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._events = asyncio.get_running_loop()
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)  # asyncio has cut the kernel's queue to the number that it accepts at once
        self._close_stalled()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        patience = f" Requests in hand have {self._drain_seconds:g} seconds; a second signal ends them now."
        logger.info("Stopping.%s", patience if self.server_state.tasks and self._drain_seconds else "")
        self._draining.set()
        asyncio.get_running_loop().call_later(self._drain_seconds, self._give_up)
        await super().shutdown(sockets)

    def hang_up(self) -> None:
        """From any thread. Requests then end as if their clients had left; cancelling them would log tracebacks."""

        def abort_all() -> None:
            for connection in self._connections():
                connection.abort()

        if self._events:
            with suppress(RuntimeError):  # the HTTP thread has ended
                self._events.call_soon_threadsafe(abort_all)

    def _close_stalled(self) -> None:
        for connection in self._connections():
            connection.close_if_stalled()
        asyncio.get_running_loop().call_later(1, self._close_stalled)

    def _connections(self) -> list[Connection]:
        return [one for one in self.server_state.connections if isinstance(one, Connection)]


@contextmanager
def _on_signals(handler: Callable[[], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda *_: handler()) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)
