"""Runs a web application beside the thread that decodes, and ends the two together."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import uvicorn

from gaudi_spec.errors import GaudiSpecError

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2  # for telling clients that their answers were cut short


class Worker(Protocol):
    """The only user of the engine."""

    def run(self) -> None:
        """Decode what the application asks for, until `stop`."""

    def stop(self) -> None:
        """Give up what is unfinished. Safe on any thread, and in a signal handler."""


class Service:
    """The worker keeps the thread that loaded the model, as devices and thread pools are set up per thread."""

    def __init__(self, app: Any, worker: Worker, listener: socket.socket, drain_seconds: float) -> None:
        config = uvicorn.Config(app, log_config=None, access_log=False, server_header=False, ws="none")
        self._http = _Http(config, worker.stop, drain_seconds)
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
    def __init__(self, config: uvicorn.Config, give_up: Callable[[], None], drain_seconds: float) -> None:
        super().__init__(config)
        self._give_up = give_up
        self._drain_seconds = drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        patience = f" Requests in hand have {self._drain_seconds:g} seconds; a second signal ends them now."
        logger.info("Stopping.%s", patience if self.server_state.tasks and self._drain_seconds else "")
        asyncio.get_running_loop().call_later(self._drain_seconds, self._give_up)
        await super().shutdown(sockets)


@contextmanager
def _on_signals(handler: Callable[[], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda *_: handler()) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)
