"""The endpoints."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from gaudi_spec.apis.answer import StreamWriter
from gaudi_spec.apis.errors import ApiError, ContextError
from gaudi_spec.apis.generation import GenerationBody
from gaudi_spec.apis.messages import CountBody
from gaudi_spec.apis.reading import APIS, Asked
from gaudi_spec.apis.responses import ResponsesBody, ResponsesWriter, refusal
from gaudi_spec.apis.schema import Body, BodyParser, Json
from gaudi_spec.apis.spelling import token_bytes
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.engine.sizing import size_cache
from gaudi_spec.engine.vocabulary import vocabulary_of
from gaudi_spec.errors import InputError
from gaudi_spec.host.memory import yield_to_other_threads
from gaudi_spec.web.listener import is_loopback
from gaudi_spec.web.server.dispatcher import Dispatcher
from gaudi_spec.web.server.errors import error_response
from gaudi_spec.web.server.exchange import Exchange, failed_stream
from gaudi_spec.web.server.gate import Gate, api_key_of, read_body
from gaudi_spec.web.server.log import ID_HEADERS, RequestLog
from gaudi_spec.web.server.options import ServerOptions
from gaudi_spec.web.server.responses import OwnResponses, ResponseStore
from gaudi_spec.web.server.store import open_store
from gaudi_spec.web.server.tokens import DetokenizeBody, TokenizeBody
from gaudi_spec.web.service import Service

if TYPE_CHECKING:
    from gaudi_spec.engine.base import BaseEngine

_Body = TypeVar("_Body", bound=Body)
_Result = TypeVar("_Result")
_Endpoint = Callable[[Request], Awaitable[Response]]


def build_server(engine: BaseEngine, options: ServerOptions, listener: socket.socket) -> Service:
    """Reserves the cache and warms up, so the service answers at once when it is run."""
    size = size_cache(engine, options.rows, options.max_context)
    prompts = replace(engine.prompts, max_context=size.context)
    prompts.encode("a")  # a tokenizer drops its saved truncation at the first call, which threads must not race for
    _prepare_constraints(prompts)
    dispatcher = Dispatcher(engine, size.rows, size.context, options.max_queue, open_store(engine, options, size))
    endpoints = _Endpoints(prompts, dispatcher, options)

    app = FastAPI(openapi_url=None)  # its documentation pages load scripts from other hosts
    for name, api in APIS.items():
        if api.path:
            app.post(api.path)(endpoints.generating(name))
    app.post("/v1/messages/count_tokens")(endpoints.encoding(CountBody))
    app.post("/tokenize")(endpoints.encoding(TokenizeBody))
    app.post("/detokenize")(endpoints.encoding(DetokenizeBody))
    app.get("/v1/responses/{name}")(endpoints.response)
    app.delete("/v1/responses/{name}")(endpoints.response)
    app.get("/v1/models")(endpoints.models)
    app.get("/v1/models/{name:path}")(endpoints.model)
    app.get("/health")(endpoints.health)
    app.get("/metrics")(endpoints.metrics)
    for kind in (InputError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    gate: ASGIApp = Gate(app, options.api_keys, is_loopback(listener.getsockname()[0]))
    gate = RequestLog(gate, {getattr(route, "path", "") for route in app.routes}, dispatcher.metrics)
    if options.allowed_origins:  # outside the gate, as a browser asks first without the key
        exposed = ("Retry-After", *ID_HEADERS)
        gate = CORSMiddleware(gate, options.allowed_origins, ("GET", "POST"), ("*",), expose_headers=exposed)
    return Service(gate, dispatcher, listener, options.drain_seconds, dispatcher.most_sequences, endpoints.draining)


def _prepare_constraints(prompts: PromptEncoder) -> None:
    """Or the first request with a constraint would stop every stream. If this fails, that request is told why."""
    if getattr(prompts.tokenizer, "is_fast", False):
        for ends in filter(None, (prompts.end_tokens([], chat=chat) for chat in (False, True))):
            with suppress(ValueError):
                vocabulary_of(prompts.tokenizer, prompts.vocab_size, ends)


class _Endpoints:
    def __init__(self, prompts: PromptEncoder, dispatcher: Dispatcher, options: ServerOptions) -> None:
        self._prompts, self._dispatcher, self._options = prompts, dispatcher, options
        self.draining = asyncio.Event()
        self._parser = BodyParser()
        self._responses = ResponseStore()
        # A grammar may take a second, so grammars have threads of their own, and other requests do not wait for them.
        self._compilers = ThreadPoolExecutor(2, "grammar", yield_to_other_threads)
        self._spell = lru_cache(maxsize=1 << 14)(partial(token_bytes, prompts.tokenizer))
        self._card = {
            "id": options.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "gaudi-spec",
            "max_model_len": prompts.max_context,
        }

    def generating(self, api: str) -> _Endpoint:
        def ask(body: GenerationBody, api_key: str | None) -> Asked:
            if isinstance(body, ResponsesBody):
                body = body.recalled(OwnResponses(self._responses, api_key, body.cache_salt))
            return Asked(api, body, body.query(self._options.drafting.given))

        def prepare(asked: Asked, api_key: str | None) -> StreamWriter:
            query = asked.query
            self._dispatcher.check_room(query.samples * len(query.prompts))  # before the work of tokenizing
            writer = asked.writer(self._options.model_name, query.requests(self._prompts, api_key), self._spell)
            assert isinstance(writer, StreamWriter)
            if isinstance(writer, ResponsesWriter):
                writer.memory = OwnResponses(self._responses, api_key, query.cache_salt)
            return writer

        async def generate(request: Request) -> Response:
            asked = await self._handle(request, APIS[api].body, partial(ask, api_key=api_key_of(request)))
            threads = self._compilers if asked.query.compiles else None
            try:
                writer = await asyncio.get_running_loop().run_in_executor(threads, prepare, asked, api_key_of(request))
            except ContextError as error:
                if isinstance(asked.body, ResponsesBody) and asked.body.stream:
                    return failed_stream(request.scope, error, refusal(asked.body, self._options.model_name, error))
                raise
            return Exchange(self._dispatcher, writer)

        return generate

    def encoding(self, kind: type[CountBody | TokenizeBody | DetokenizeBody]) -> _Endpoint:
        async def encode(request: Request) -> Response:
            return await self._handle(request, kind, lambda body: JSONResponse(body.answer(self._prompts)))

        return encode

    def response(self, request: Request, name: str) -> Response:
        remove = request.method == "DELETE"
        found = OwnResponses(self._responses, api_key_of(request)).response(name, remove=remove)
        if not found:
            raise ApiError(404, f"Response with id {name!r:.100} not found. Only recent ones are kept.")
        return JSONResponse({"id": name, "object": "response", "deleted": True} if remove else found)

    async def models(self) -> Json:
        names = (self._options.model_name, *self._options.aliases)
        return {"object": "list", "data": [self._card | {"id": name} for name in names]}

    async def model(self, name: str) -> Json:
        self._check_model(name)
        return self._card | {"id": name}

    async def health(self) -> Json:
        return {"status": "ok"}

    async def metrics(self, request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._dispatcher.metrics.registry), media_type=media_type)

    async def _handle(self, request: Request, kind: type[_Body], use: Callable[[_Body], _Result]) -> _Result:
        """Every body comes this way. Work that grows with it is done on a thread, so that streams go on."""
        content = await read_body(request, self._options.max_body_bytes, self.draining)

        def work() -> _Result:
            body = self._parser.parse(kind, content)
            self._check_model(body.model)
            return use(body)

        return await asyncio.to_thread(work)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._options.model_name, *self._options.aliases):
            message = f"This server has only the model {self._options.model_name!r}, not {name!r:.200}."
            message += " --served_model_name gives it more names."
            raise ApiError(404, message, code="model_not_found", param="model")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = ", ".join(f"{min(route.methods)} {route.path_format}" for route in request.app.routes)
        asked = f"{request.method} {request.scope['path'][:100]}"
        error = ApiError(error.status_code, f"{error.detail}: {asked}. This server answers {routes}.")
    if isinstance(error, InputError) and not isinstance(error, ApiError):
        error = ApiError(400, str(error), code="invalid_value")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The server has failed. Its log has the cause.")
    return error_response(error, request.scope["path"])
