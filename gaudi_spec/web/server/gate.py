"""What every HTTP request passes first: who may ask, and how much they may send."""

from __future__ import annotations

import asyncio
import hmac
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from gaudi_spec.apis.errors import ApiError
from gaudi_spec.web.listener import is_loopback
from gaudi_spec.web.server.errors import client_left, error_response, shutting_down
from gaudi_spec.web.server.log import entry_of
from gaudi_spec.web.server.options import KEY_VARIABLE


class Gate:
    """Checks the key."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], local: bool) -> None:
        self._app, self._api_keys, self._local = app, api_keys, local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" and scope["path"] != "/health" else None
        await (error_response(refusal, scope["path"]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, request: Request) -> ApiError | None:
        if self._api_keys:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            for sent in (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
                for number, key in enumerate(self._api_keys, 1):
                    if hmac.compare_digest(sent.strip().encode(), key.encode()):
                        request.scope["api_key"], entry_of(request.scope).key = key, number
                        return None
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `X-Api-Key: KEY`."
            return ApiError(401, message, code="invalid_api_key")
        if self._local and not _names_loopback(request.headers.get("host", "localhost")):
            # Or any web page could use the server, by pointing its own name at 127.0.0.1.
            message = f"Without an API key this server answers only as localhost. To use a proxy, set {KEY_VARIABLE}."
            return ApiError(403, message, code="foreign_host")
        return None


def api_key_of(request: Request) -> str | None:
    """The key that let it in. None if the server has no keys, whatever the client has sent."""
    return request.scope.get("api_key")


async def read_body(request: Request, limit: int, draining: asyncio.Event) -> bytes:
    """A server that is stopping does not wait for the rest of a body."""
    reading, stopping = asyncio.create_task(_read(request, limit)), asyncio.create_task(draining.wait())
    try:
        await asyncio.wait((reading, stopping), return_when=asyncio.FIRST_COMPLETED)
        if not reading.done():
            raise shutting_down()
        return reading.result()
    finally:
        reading.cancel()
        stopping.cancel()


async def _read(request: Request, limit: int) -> bytes:
    # A web page cannot send this type to another site without asking it first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body with `Content-Type: application/json`.", code="unsupported_media_type")
    too_large = ApiError(413, f"The body is over this server's limit of {limit:,} bytes.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise client_left() from None
    return bytes(body)


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
