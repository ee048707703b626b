"""The endpoints."""

from __future__ import annotations

import asyncio
import socket
import time
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from gaudi_spec.decoding import request as decoding
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError, PromptTooLongError
from gaudi_spec.web.listener import is_loopback
from gaudi_spec.web.server.answers import Answer, ChatAnswer, Json, TextAnswer
from gaudi_spec.web.server.dispatcher import Dispatcher
from gaudi_spec.web.server.errors import ApiError
from gaudi_spec.web.server.exchange import Exchange
from gaudi_spec.web.server.gate import Gate, read_body
from gaudi_spec.web.server.options import ServerOptions
from gaudi_spec.web.server.schema import Body, ChatBody, TextBody, parse
from gaudi_spec.web.server.spelling import token_bytes
from gaudi_spec.web.service import Service

if TYPE_CHECKING:
    from gaudi_spec.engine.engine import Engine


def build_server(engine: Engine, options: ServerOptions, listener: socket.socket) -> Service:
    """Reserves the cache and warms up, so the service answers at once when it is run."""
    prompts = replace(engine.prompts, max_context=min(engine.prompts.max_context, options.max_context))
    prompts.encode("a")  # a tokenizer drops its saved truncation at the first call, which threads must not race for
    dispatcher = Dispatcher(engine, options.rows, prompts.max_context, options.max_queue)
    endpoints = _Endpoints(prompts, dispatcher, options)

    app = FastAPI(openapi_url=None)  # its documentation pages load scripts from other hosts
    app.post("/v1/chat/completions")(endpoints.chat)
    app.post("/v1/completions")(endpoints.text)
    app.get("/v1/models")(endpoints.models)
    app.get("/v1/models/{name:path}")(endpoints.model)
    app.get("/health")(endpoints.health)
    app.get("/metrics")(endpoints.metrics)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    gate = Gate(app, options.api_key, is_loopback(listener.getsockname()[0]), dispatcher.metrics)
    return Service(gate, dispatcher, listener, options.drain_seconds)


class _Endpoints:
    def __init__(self, prompts: PromptEncoder, dispatcher: Dispatcher, options: ServerOptions) -> None:
        self._prompts, self._dispatcher, self._options = prompts, dispatcher, options
        self._spell = lru_cache(maxsize=1 << 14)(partial(token_bytes, prompts.tokenizer))
        self._card = {
            "id": options.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "gaudi-spec",
            "max_model_len": prompts.max_context,
        }

    async def chat(self, request: Request) -> Response:
        if not self._prompts.tokenizer.chat_template:
            raise ApiError(400, "This model has no chat template. Use /v1/completions.", param="messages")
        return await self._complete(request, ChatBody, ChatAnswer)

    async def text(self, request: Request) -> Response:
        return await self._complete(request, TextBody, TextAnswer)

    async def models(self) -> Json:
        return {"object": "list", "data": [self._card]}

    async def model(self, name: str) -> Json:
        self._check_model(name)
        return self._card

    async def health(self) -> Json:
        return {"status": "ok"}

    async def metrics(self, request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._dispatcher.metrics.registry), media_type=media_type)

    async def _complete(self, request: Request, kind: type[Body], answer: type[Answer]) -> Response:
        body = parse(kind, await read_body(request, self._options.max_body_bytes))
        self._check_model(body.model)
        self._dispatcher.check_room(body.n * len(body.prompts))  # before the work of tokenizing
        sequences = await asyncio.to_thread(self._sequences, body)
        return Exchange(
            self._dispatcher,
            answer(self._options.model_name, sequences, body.n, self._spell),
            streamed=body.stream,
            with_usage=body.stream_options.include_usage,
        )

    def _sequences(self, body: Body) -> list[decoding.Request]:
        settings = body.settings(self._options.drafting)
        try:
            checked = [self._prompts.request(prompt, settings) for prompt in body.prompts]
        except PromptTooLongError:  # its message names a flag of the command line
            message = f"The prompt leaves no room for an answer in a context of {self._prompts.max_context:,} tokens."
            raise ApiError(400, message, code="context_length_exceeded", param=body.prompt_field) from None
        except InputError as error:
            raise ApiError(400, str(error), code="invalid_value", param=body.prompt_field) from None
        return decoding.number_samples(one for one in checked for _ in range(body.n))

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._options.model_name):
            message = f"This server has only the model {self._options.model_name!r}, not {name!r}."
            raise ApiError(404, message, code="model_not_found", param="model")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = ", ".join(f"{min(route.methods)} {route.path_format}" for route in request.app.routes)
        asked = f"{request.method} {request.scope['path'][:200]}"
        error = ApiError(error.status_code, f"{error.detail}: {asked}. This server answers {routes}.")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The server has failed. Its log has the cause.")
    return error.response()
