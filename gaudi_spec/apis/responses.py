"""OpenAI's /v1/responses."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, Protocol

from pydantic import BeforeValidator, Field

from gaudi_spec.apis.answer import Answer, AnswerPart, Event, StreamWriter, Usage, new_id
from gaudi_spec.apis.errors import CONTEXT_FULL, ApiError, ContextError, invalid
from gaudi_spec.apis.generation import UNLIMITED, Alternatives, GenerationBody, JsonFormat, constraint_of
from gaudi_spec.apis.query import Query
from gaudi_spec.apis.schema import Content, Items, Json, Object
from gaudi_spec.apis.tools import TEXT_ARGUMENT, Origin, Tool, built_in, chosen, origins, without_built_in
from gaudi_spec.chat.messages import join_parts
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.decoding.request import Token

_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "item_reference": ("id",),
    "reasoning": (),
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9]+")  # it holds its response's
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_CODEX_TURN = re.compile(r'"request_kind":\s*"turn"')
_NOTICE = "[From the server: the conversation must be compacted. Codex does that if model_context_window is set.]"
_FORGOTTEN = "It was not stored, or has made room for newer ones. Send the whole conversation as input."


class Memory(Protocol):
    """One client's earlier responses."""

    def keep(self, response: Json, items: list[Json]) -> None: ...

    def response(self, name: str) -> Json | None: ...

    def conversation(self, name: str) -> list[Json] | None:
        """The items that led to a response, and its own."""


class _Item(Object):
    harmless: ClassVar = {"status", "phase", "encrypted_content", "parsed_arguments", "caller"}

    type: Literal[
        "message", "reasoning", "item_reference",
        "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output",
    ] = "message"  # fmt: skip
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Content = ""
    summary: Items[Json] = []
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: Content = ""

    @classmethod
    def _respelled(cls, fields: Json) -> Json:
        only_id = [name for name in fields if fields[name] is not None] == ["id"]
        return fields | {"type": "item_reference"} if only_id else fields

    def as_call(self) -> Json:
        arguments = {TEXT_ARGUMENT: self.input} if self.type == "custom_tool_call" else self.arguments
        return {
            "id": self.call_id,
            "function": {"name": Origin(self.name, self.namespace).flat, "arguments": arguments},
        }


def _as_items(given: Any) -> Any:
    """Without what built-in tools have left."""
    if not isinstance(given, list):
        return [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [item for item in given if not (isinstance(item, dict) and built_in(item.get("type")))]


class _TextOptions(Object):
    harmless: ClassVar = {"verbosity"}  # a hint that only OpenAI's own models were taught

    format: JsonFormat | None = None


class _Reasoning(Object):
    harmless: ClassVar = {"summary", "generate_summary", "context"}  # the reasoning comes whole

    effort: str | None = None


class ResponsesBody(GenerationBody):
    harmless: ClassVar = GenerationBody.harmless | {"stream_options", "max_tool_calls"}  # it limits only built-in tools
    unsupported: ClassVar = GenerationBody.unsupported | {
        "conversation": (),
        "background": (False,),
        "context_management": ([],),
    }

    input: Annotated[Items[_Item], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: Annotated[Items[Tool], BeforeValidator(without_built_in)] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    chat_template_kwargs: Json = {}
    include: Items[str] = []  # all but log-probabilities are of things that no answer here has
    top_logprobs: Alternatives = 0
    client_metadata: Json = {}
    _has_previous: bool = False

    def recalled(self, memory: Memory) -> ResponsesBody:
        """With the items themselves in place of references to them. What is not found, `query` refuses."""
        responses = cache(memory.response)

        def found(item: _Item) -> _Item:
            named = _ITEM_ID.fullmatch(item.id) if item.type == "item_reference" else None
            output = (named and responses(f"resp_{named[1]}")) or {"output": []}
            return next((_Item.model_validate(one) for one in output["output"] if one["id"] == item.id), item)

        earlier = memory.conversation(self.previous_response_id) if self.previous_response_id else None
        items = [*map(_Item.model_validate, earlier or ()), *map(found, self.input)]
        body = self.model_copy(update={"input": items})
        body._has_previous = earlier is not None
        return body

    def query(self, flags: Mapping[str, Any]) -> Query:
        if self.previous_response_id and not self._has_previous:
            message = f"Previous response with id {self.previous_response_id!r:.100} not found. {_FORGOTTEN}"
            raise ApiError(400, message, code="previous_response_not_found", param="previous_response_id")
        functions = [one for tool in self.tools for one in tool.functions()]
        chat = ChatOptions(
            *chosen([function for _, function in functions], self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            continue_final_message=None if self.input[-1].type == "message" else False,
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        settings = self._settings(flags, constraint_of(self.text.format))
        settings = replace(settings, logprobs=self.top_logprobs if scored else None)
        query = self._query([self._messages()], "input", settings, chat)
        return replace(query, origins=origins(functions), truncates=self.truncation == "auto")

    def can_compact(self) -> bool:
        """Whether it is a turn of Codex's with answers to summarize. One that has been told and has not, cannot."""
        said = [str(item.content) for item in self.input if item.role == "assistant"]
        is_turn = _CODEX_TURN.search(str(self.client_metadata.get("x-codex-turn-metadata")))
        return bool(is_turn and said) and not any(_NOTICE in text for text in said)

    def _messages(self) -> list[Json]:
        """An assistant's turn comes as several items: its reasoning, its text and each call."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self.input):
            if missing := [name for name in _NEEDED[item.type] if name not in item.model_fields_set]:
                raise invalid(f"input[{index}].{missing[0]}", f"input[{index}].{missing[0]} is missing.")
            if item.type == "item_reference":
                raise ApiError(404, f"Item with id {item.id!r:.100} not found. {_FORGOTTEN}", param="input")
            if item.type.endswith("_output"):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": join_parts(item.output)})
            elif item.role != "assistant":
                messages.append({"role": item.role, "content": join_parts(item.content)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                turn, text = messages[-1], join_parts(item.content or item.summary)
                if item.type.endswith("_call"):
                    turn.setdefault("tool_calls", []).append(item.as_call())
                elif not isinstance(text, str):
                    raise invalid(f"input[{index}].content", "Of the assistant's parts, only text can be read.")
                elif text:
                    field = "content" if item.type == "message" else "reasoning_content"
                    turn[field] = "\n".join(filter(None, (turn.get(field), text)))
        return messages


class ResponsesWriter(StreamWriter):
    named = True

    def __init__(self, answer: Answer, body: ResponsesBody) -> None:
        super().__init__(answer)
        (self._choice,) = answer.choices
        self.memory: Memory | None = None  # which keeps the response once it is whole
        self._body = body
        self._id = new_id("")
        self._numbers = count()
        self._created = False
        settings = self._choice.request.settings
        self._head = _head(body, self._id, answer.model)
        self._head |= {"temperature": settings.temperature, "top_p": settings.top_p}

    def whole(self, events: list[Event]) -> Json:
        cut = self._choice.finish == "length"
        response: Json = self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(part) for part in self._choice.parts],
            "usage": _usage(self.answer.usage()),
        }
        if self.memory and self._body.store:
            items = [item.model_dump(exclude_unset=True) for item in self._body.input]
            self.memory.keep(response, items + response["output"])
        return response

    def chunks(self, event: Event) -> Iterator[Json]:
        if event.first:
            yield from self.keep_alive()
        for part, text, opens, tokens in event.deltas:
            if opens:
                if part.index:
                    yield from self._close(self._choice.parts[part.index - 1])
                yield from self._open(part)
            yield self._text_event(part, "delta", tokens, delta=text)
        if event.finish and self._choice.parts:
            yield from self._close(self._choice.parts[-1])

    def keep_alive(self) -> list[Json]:
        """Events, since Codex does not count a comment as a sign of life."""
        names = ["in_progress"] if self._created else ["created", "in_progress"]
        self._created = True
        return [self._event(name, response=self._head | {"status": "in_progress", "output": []}) for name in names]

    def closing(self) -> list[Json]:
        """Told that an answer is incomplete, Codex asks for it again. Told that the context is full, it makes room."""
        response = self.whole([])
        if self._fills_context():
            message = "The answer has filled the context window. Shorten the input, or raise --max_context."
            error = {"code": CONTEXT_FULL, "message": message}
            response |= {"status": "failed", "error": error, "incomplete_details": None}
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> list[Json]:
        return _failure(self._head, error, self._numbers)

    def _fills_context(self) -> bool:
        query, finish = self.answer.query, self._choice.completion.finish_reason
        return finish == "length" and query.settings.max_new_tokens == UNLIMITED and not query.truncates

    def _open(self, part: AnswerPart) -> Iterator[Json]:
        empty: Json = {_text_field(part): ""} if part.kind == "call" else {"content": []}
        item = self._item(part) | empty | ({} if part.tool.custom else {"status": "in_progress"})
        yield self._event("output_item.added", output_index=part.index, item=item)
        if part.kind != "call":
            yield self._event("content_part.added", **self._place(part), part=self._content(AnswerPart(0, part.kind)))

    def _close(self, part: AnswerPart) -> Iterator[Json]:
        yield self._text_event(part, "done", part.tokens, **{_text_field(part): part.text})
        if part.kind != "call":
            yield self._event("content_part.done", **self._place(part), part=self._content(part))
        yield self._event("output_item.done", output_index=part.index, item=self._item(part))

    def _item(self, part: AnswerPart) -> Json:
        cut = self._choice.finish == "length" and part is self._choice.parts[-1]
        cut = not part.call if part.kind == "call" else cut
        item = {"id": self._place(part)["item_id"], "status": "incomplete" if cut else "completed"}
        if part.kind == "call":
            if part.tool.custom:  # it has no status, and comes whole
                del item["status"]
            kind = "custom_tool_call" if part.tool.custom else "function_call"
            item |= {"namespace": part.tool.namespace} if part.tool.namespace else {}
            return item | {"type": kind, "call_id": part.call_id, "name": part.tool.name, _text_field(part): part.text}
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._content(part)]}
        return item | {"type": "message", "role": "assistant", "content": [self._content(part)]}

    def _place(self, part: AnswerPart) -> Json:
        place = {"item_id": f"{_ID_PREFIXES[part.kind]}_{self._id}{part.index}", "output_index": part.index}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _text_event(self, part: AnswerPart, step: str, tokens: list[Token], **fields: Any) -> Json:
        fields |= {"logprobs": self._scored(tokens, with_bytes=False)} if part.kind == "text" else {}
        name = "custom_tool_call_input" if part.tool.custom else _TEXT_EVENTS[part.kind]
        return self._event(f"{name}.{step}", **self._place(part), **fields)

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _content(self, part: AnswerPart) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": part.text}
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": self._scored(part.tokens)}


def refusal(body: ResponsesBody, model: str, error: ContextError) -> list[Json]:
    """A whole stream, for a prompt that fills the context.

    Codex 0.177 shortens a request for a summary when it fails with this code. When a turn fails, it sets its count of
    tokens to 0, and so never compacts again. So a turn is answered with the refusal's words and the prompt's true size.
    """
    name = new_id("")
    head = _head(body, name, model)
    if not body.can_compact():
        return _failure(head, error, count())
    content = [{"type": "output_text", "text": f"{_NOTICE} {error}", "annotations": [], "logprobs": []}]
    item = {"id": f"msg_{name}0", "type": "message", "role": "assistant", "status": "completed", "content": content}
    usage = _usage(Usage(error.tokens, 0, 0, 0, 0, 0))
    response = head | {"status": "completed", "output": [item], "usage": usage, "end_turn": False}
    return [
        {"type": "response.output_item.done", "sequence_number": 0, "output_index": 0, "item": item},
        {"type": "response.completed", "sequence_number": 1, "response": response},
    ]


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.new,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.new,
    }


def _failure(head: Json, error: ApiError, numbers: Iterator[int]) -> list[Json]:
    # The published event is flat, but OpenAI's client raises only for a nested "error".
    cause = {"code": error.code or "server_error", "message": str(error)}
    failed = head | {"status": "failed", "error": cause, "output": []}
    return [
        {"type": "error", "sequence_number": next(numbers), **cause, "param": error.param} | error.for_openai(),
        {"type": "response.failed", "sequence_number": next(numbers), "response": failed},
    ]


def _head(body: ResponsesBody, name: str, model: str) -> Json:
    echoed = {"instructions", "previous_response_id", "truncation", "max_output_tokens", "temperature", "top_p"}
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "error": None,
        "incomplete_details": None,
        "metadata": {},
        "tools": [_echoed(tool) for tool in body.tools],
        **body.model_dump(include=echoed | {"tool_choice", "parallel_tool_calls"}),
    }


def _text_field(part: AnswerPart) -> str:
    return "text" if part.kind != "call" else "input" if part.tool.custom else "arguments"


def _echoed(tool: Tool) -> Json:
    always = {"parameters": tool.parameters, "strict": tool.strict} if tool.type == "function" else {}
    return tool.model_dump(exclude_none=True) | always
