"""One request from the queue to its last byte."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from gaudi_spec.decoding.request import Token
from gaudi_spec.web.server.answers import Answer, Json
from gaudi_spec.web.server.dispatcher import Dispatcher, Order
from gaudi_spec.web.server.errors import ApiError, client_left

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx holds the tokens back


class Exchange(Response):
    """A response that decodes while it is sent, so that it sees its client leave, also while it waits for a row."""

    def __init__(self, dispatcher: Dispatcher, answer: Answer, *, streamed: bool, with_usage: bool) -> None:
        super().__init__()
        self._dispatcher, self._answer = dispatcher, answer
        self._streamed, self._with_usage = streamed, with_usage
        self._events = asyncio.get_running_loop()
        self._arrivals: asyncio.Queue[list[Token] | ApiError] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        order = Order(self._answer.requests, self._deliver, self._streamed)
        self._dispatcher.submit(order)
        watching = asyncio.create_task(self._watch(order, receive))
        try:
            if self._streamed:
                stream = StreamingResponse(self._stream(), media_type="text/event-stream", headers=_STREAM_HEADERS)
                with suppress(OSError):  # how some servers say that the client has left
                    await stream.stream_response(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watching.cancel()
            self._dispatcher.cancel(order)

    def _deliver(self, arrival: list[Token] | ApiError) -> None:
        with suppress(RuntimeError):  # the HTTP thread has ended
            self._events.call_soon_threadsafe(self._arrivals.put_nowait, arrival)

    async def _watch(self, order: Order, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.cancel(order)
        self._arrivals.put_nowait(client_left())

    async def _whole(self) -> Response:
        arrival = await self._arrivals.get()
        if isinstance(arrival, ApiError):
            return arrival.response()
        return await asyncio.to_thread(lambda: JSONResponse(self._answer.whole(arrival)))

    async def _stream(self) -> AsyncIterator[str]:
        yield _events(self._answer.opening_chunks())
        while not self._answer.finished:
            arrival = await self._arrivals.get()
            if isinstance(arrival, ApiError):
                yield _events([arrival.body()])
                return
            yield _events(self._answer.chunks(arrival))
        yield _events([self._answer.usage_chunk()] if self._with_usage else []) + "data: [DONE]\n\n"


def _events(chunks: Iterable[Json]) -> str:
    # In ASCII, as some clients take U+2028 and U+0085 for ends of lines.
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)
