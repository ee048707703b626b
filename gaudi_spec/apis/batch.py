"""The lines of OpenAI's, Anthropic's and Gemini's batch files, and of their result files."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from gaudi_spec.apis.errors import ApiError
from gaudi_spec.errors import InputError

if TYPE_CHECKING:
    from gaudi_spec.apis.reading import Asked

ENVELOPES = {"body": "openai", "params": "anthropic", "request": "gemini"}  # the field that holds each one's request
_APIS = {"anthropic": "messages", "gemini": "gemini"}
_PROMPTS = {"messages", "contents", "input", "prompt"}


class BatchLine(NamedTuple):
    provider: str | None  # None for a request without an envelope
    api: str | None  # as `reading.read` takes it
    body: Any


def split_line(record: Mapping[str, Any]) -> tuple[BatchLine, dict[str, Any]] | None:
    """The request and the fields beside it, such as its id. None unless the record is a provider's line."""
    for envelope, provider in ENVELOPES.items():
        body = record.get(envelope)
        if isinstance(body, Mapping) and ("custom_id" in record or not _PROMPTS.isdisjoint(body)):
            api = record.get("url") if provider == "openai" else _APIS[provider]
            beside = {name: value for name, value in record.items() if name not in (envelope, "method", "url")}
            return BatchLine(provider, api, body), beside
    return None


def ask(line: BatchLine, flags: Mapping[str, Any], room: int, system_prompt: str | None = None) -> Asked:
    """As the server reads the body, but `room` bounds an answer that nothing else does: the cache is sized by it."""
    from gaudi_spec.apis.generation import UNLIMITED  # pydantic's classes take a while to build
    from gaudi_spec.apis.reading import read

    asked = read(line.body, line.api, flags)
    query = asked.query
    if query.settings.max_new_tokens == UNLIMITED:
        query = replace(query, settings=replace(query.settings, max_new_tokens=room))
    if system_prompt is not None and query.chat:
        chats: list[Any] = [[{"role": "system", "content": system_prompt}, *one] for one in query.prompts]
        query = replace(query, prompts=chats)
    return replace(asked, query=query)


def result_line(provider: str, fields: Mapping[str, Any], index: int, response: Any) -> dict[str, Any]:
    """`response` is the body, or an `InputError`. A line without an id is named after its place."""
    if isinstance(response, InputError) and not isinstance(response, ApiError):
        response = ApiError(400, str(response), code="invalid_value")
    error = response if isinstance(response, ApiError) else None
    given = fields.get("key" if provider == "gemini" else "custom_id")
    name = f"request-{index + 1}" if given is None else str(given)
    if provider == "gemini":
        return {"key": name} | (error.for_gemini() if error else {"response": response})
    if provider == "anthropic":
        result = {"type": "errored", "error": error.for_anthropic()} if error else {"type": "succeeded"}
        return {"custom_id": name, "result": result if error else result | {"message": response}}
    answer = {"status_code": error.status if error else 200, "request_id": f"req_{uuid.uuid4().hex}"}
    return {
        "id": f"batch_req_{uuid.uuid4().hex}",
        "custom_id": name,
        "response": answer | {"body": error.for_openai() if error else response},
        "error": {"code": error.code or "invalid_value", "message": str(error)} if error else None,
    }
