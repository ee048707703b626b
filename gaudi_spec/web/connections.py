"""Limits on connections, so that clients who neither send nor read cannot crowd out those who do."""

from __future__ import annotations

import asyncio
import sys
import time
from typing import ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE_SECONDS = 60  # for a client that neither sends nor reads
SPARE_CONNECTIONS = 512  # beyond those that the application can keep busy


class Connection(H11Protocol):
    """uvicorn's own limit answers 503 to everyone once silent connections fill it, and closes none of them."""

    limit: ClassVar[int]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_active = time.monotonic()
        self._unsent = 0
        if len(self.connections) > self.limit:
            stalled = (one for one in self.connections if isinstance(one, Connection) and one._waits_for_client())
            min(stalled, key=lambda one: one._last_active).abort()

    def data_received(self, data: bytes) -> None:
        self._last_active = time.monotonic()
        super().data_received(data)

    def close_if_stalled(self) -> None:
        """To be called about once a second."""
        unsent = self.transport.get_write_buffer_size()
        if unsent != self._unsent or not self._waits_for_client():
            self._unsent, self._last_active = unsent, time.monotonic()
        elif time.monotonic() - self._last_active > PATIENCE_SECONDS:
            self.abort()

    def abort(self) -> None:
        """Unlike closing, this does not wait for the client to read what is buffered."""
        self.connections.discard(self)
        self.transport.abort()

    def _waits_for_client(self) -> bool:
        """For a request, for the rest of one, or for it to read its response."""
        answering = self.cycle is not None and not self.cycle.more_body and not self.cycle.response_complete
        return not answering or self.transport.get_write_buffer_size() > 0


def limited_connections(busy: int) -> type[Connection]:
    """`busy` is the most requests that the application holds at once. Half of the process's files stay free."""
    most = busy + SPARE_CONNECTIONS
    if sys.platform != "win32":
        import resource

        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = most if files == resource.RLIM_INFINITY else min(most, files // 2)

    class Limited(Connection):
        limit = most

    return Limited
