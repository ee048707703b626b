"""A provider's body as requests for the loop, and their tokens as that provider's response."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from gaudi_spec.apis.answer import Answer, Writer
from gaudi_spec.apis.chat import ChatBody, ChatWriter
from gaudi_spec.apis.completions import CompletionsBody, CompletionsWriter
from gaudi_spec.apis.errors import ApiError, invalid
from gaudi_spec.apis.gemini import GeminiBody, GeminiWriter
from gaudi_spec.apis.generation import GenerationBody
from gaudi_spec.apis.messages import MessagesBody, MessagesWriter
from gaudi_spec.apis.query import Query
from gaudi_spec.apis.responses import ResponsesBody, ResponsesWriter
from gaudi_spec.apis.schema import BodyParser, Json
from gaudi_spec.apis.spelling import token_bytes
from gaudi_spec.errors import InputError, first_line

if TYPE_CHECKING:
    from gaudi_spec.decoding.request import Request, Token


class Api(NamedTuple):
    path: str | None  # None if the server lacks it
    body: type[GenerationBody]
    writer: Callable[[Answer, Any], Writer]


APIS = {
    "chat": Api("/v1/chat/completions", ChatBody, ChatWriter),
    "completions": Api("/v1/completions", CompletionsBody, CompletionsWriter),
    "responses": Api("/v1/responses", ResponsesBody, ResponsesWriter),
    "messages": Api("/v1/messages", MessagesBody, MessagesWriter),
    "gemini": Api(None, GeminiBody, GeminiWriter),
}
_PROMPT_FIELDS = {"contents": "gemini", "messages": "chat", "input": "responses", "prompt": "completions"}
_ANTHROPIC_FIELDS = {"system", "stop_sequences", "thinking", "output_config", "output_format"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking")
_PARSER = BodyParser()


@dataclass(frozen=True)
class Asked:
    api: str  # a key of `APIS`
    body: GenerationBody
    query: Query

    def writer(self, model: str, requests: Sequence[Request], spell: Callable[[int], bytes]) -> Writer:
        return APIS[self.api].writer(Answer(model, self.query, requests, spell), self.body)

    def response(self, model: str, requests: Sequence[Request], tokens: Iterable[Token], tokenizer: Any) -> Json:
        """From all the tokens of `query.requests`. Raises `ApiError` if one of them ended in an error."""
        writer = self.writer(model, requests, partial(token_bytes, tokenizer))
        return writer.whole(writer.answer.read(list(tokens)))


def read(body: Any, api: str | None = None, flags: Mapping[str, Any] | None = None) -> Asked:
    """Raises `ApiError`. `api` is a key of `APIS` or a path; without it the body's own fields tell.

    `flags` are fields of `Settings`, for what the body does not set.
    """
    if not isinstance(body, Mapping):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    name = api_of(body) if api is None else _named(api)
    try:
        content = json.dumps(dict(body), allow_nan=False).encode()
    except (RecursionError, TypeError, ValueError) as error:
        raise ApiError(400, f"The body is not JSON: {first_line(error)}", code="invalid_json") from None
    parsed = _PARSER.parse(APIS[name].body, content)
    try:
        return Asked(name, parsed, parsed.query(flags or {}))
    except ApiError:
        raise
    except InputError as error:
        raise ApiError(400, str(error), code="invalid_value") from None


def api_of(body: Mapping[str, Any]) -> str:
    """A body with nothing that only Anthropic has is OpenAI's. Both then make the same prompt of it."""
    name = next((name for field, name in _PROMPT_FIELDS.items() if field in body), None)
    if name is None:
        raise invalid("messages", f"A request needs one of {', '.join(_PROMPT_FIELDS)}.")
    blocks = (block for message in _objects(body.get("messages")) for block in _objects(message.get("content")))
    anthropic = (
        not _ANTHROPIC_FIELDS.isdisjoint(body)
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return "messages" if name == "chat" and anthropic else name


def _named(api: str) -> str:
    for name, one in APIS.items():
        if api in (name, one.path):
            return name
    paths = ", ".join(one.path for one in APIS.values() if one.path)
    raise ApiError(404, f"{api!r:.100} is not answered here. Use one of {paths}.", code="invalid_url", param="url")


def _objects(items: Any) -> list[Mapping[str, Any]]:
    return [item for item in items if isinstance(item, Mapping)] if isinstance(items, list | tuple) else []
