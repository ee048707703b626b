"""One request from the queue to its last byte."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from gaudi_spec.apis.answer import StreamWriter
from gaudi_spec.apis.errors import ApiError
from gaudi_spec.apis.schema import Json
from gaudi_spec.decoding.request import Token
from gaudi_spec.web.server.dispatcher import Dispatcher, Order
from gaudi_spec.web.server.errors import client_left
from gaudi_spec.web.server.log import entry_of

MAX_UNREAD_BYTES = 4 << 20  # of one stream, beyond what the system's buffers hold
KEEP_ALIVE_SECONDS = 10  # clients and proxies give up on a stream that is silent while a long prompt is read
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx holds the tokens back


class Exchange(Response):
    """A response that decodes while it is sent, so that it sees its client leave, also while it waits for a row."""

    def __init__(self, dispatcher: Dispatcher, writer: StreamWriter) -> None:
        super().__init__()
        self._dispatcher, self._writer, self._answer = dispatcher, writer, writer.answer
        self._order = Order([one.request for one in self._answer.choices], self._deliver, self._answer.query.streamed)
        self._events = asyncio.get_running_loop()
        self._arrivals: asyncio.Queue[list[Token] | ApiError] = asyncio.Queue()
        self._outbox: asyncio.Queue[str | None] = asyncio.Queue()  # None ends the stream
        self._unread = 0  # bytes in the outbox
        self._heard = False  # whether anything was posted since the last keep-alive was due

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._entry = entry_of(scope)
        self._dispatcher.submit(self._order)
        self._entry.answer = self._answer
        watching = asyncio.create_task(self._watch(receive))
        try:
            if self._order.streamed:
                stream = StreamingResponse(self._read_outbox(), media_type="text/event-stream", headers=_STREAM_HEADERS)
                await asyncio.gather(self._fill_outbox(), stream.stream_response(send))
            else:
                tokens = await self._next_tokens()
                await (await asyncio.to_thread(self._whole, tokens))(scope, receive, send)
        finally:
            self._entry.first_token = self._order.first_token
            watching.cancel()
            self._dispatcher.cancel(self._order)

    def _deliver(self, arrival: list[Token] | ApiError) -> None:
        with suppress(RuntimeError):  # the HTTP thread has ended
            self._events.call_soon_threadsafe(self._arrivals.put_nowait, arrival)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.cancel(self._order)
        self._arrivals.put_nowait(client_left())

    async def _next_tokens(self) -> list[Token]:
        arrival = await self._arrivals.get()
        if isinstance(arrival, ApiError):
            raise arrival
        return arrival

    def _whole(self, tokens: list[Token]) -> Response:
        return JSONResponse(self._writer.whole(self._answer.read(tokens)))

    async def _fill_outbox(self) -> None:
        """Keeps up with decoding whether or not the client reads, so that it knows how far behind the client is."""
        beating = asyncio.create_task(self._keep_alive())
        try:
            while not self._answer.finished:
                tokens = await self._next_tokens()
                if self._unread > MAX_UNREAD_BYTES:
                    message = f"Over {MAX_UNREAD_BYTES:,} bytes of this stream were left unread. Read it as it comes."
                    raise ApiError(408, message, code="stream_not_read")
                slow = self._answer.query.echo  # a prompt's log-probabilities would hold up the other streams
                self._post(await asyncio.to_thread(self._chunks, tokens) if slow else self._chunks(tokens))
                await asyncio.sleep(0)  # lets it be sent, even if more tokens are waiting
            self._post(self._encode(self._writer.closing()) + ("" if self._writer.named else "data: [DONE]\n\n"))
        except ApiError as error:
            self._entry.ended_by = error.status
            self._post(self._encode(self._writer.failure(error)))
        finally:
            beating.cancel()
            self._dispatcher.cancel(self._order)
            self._outbox.put_nowait(None)

    async def _keep_alive(self) -> None:
        while True:
            self._heard = False
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if not self._heard:
                self._post(self._encode(self._writer.keep_alive()) or ": keep-alive\n\n")

    def _post(self, text: str) -> None:
        self._heard |= bool(text)
        self._unread += len(text)
        self._outbox.put_nowait(text)

    async def _read_outbox(self) -> AsyncIterator[str]:
        while (text := await self._outbox.get()) is not None:
            self._unread -= len(text)
            yield text

    def _chunks(self, tokens: list[Token]) -> str:
        return self._encode(chunk for event in self._answer.read(tokens) for chunk in self._writer.chunks(event))

    def _encode(self, chunks: Iterable[Json]) -> str:
        return _as_events(chunks, named=self._writer.named)


def failed_stream(scope: Scope, error: ApiError, chunks: list[Json]) -> Response:
    entry_of(scope).ended_by = error.status
    return Response(_as_events(chunks, named=True), media_type="text/event-stream", headers=_STREAM_HEADERS)


def _as_events(chunks: Iterable[Json], *, named: bool) -> str:
    # In ASCII, as some clients take U+2028 and U+0085 for ends of lines.
    return "".join(
        (f"event: {chunk['type']}\n" if named else "") + f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"
        for chunk in chunks
    )
