"""OpenAI's /v1/chat/completions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gaudi_spec.apis.answer import AnswerPart, Event
from gaudi_spec.apis.choices import ChoicesBody, ChoicesWriter
from gaudi_spec.apis.errors import ApiError
from gaudi_spec.apis.generation import Alternatives, Length, constraint_of
from gaudi_spec.apis.query import Query
from gaudi_spec.apis.schema import Content, Items, Json, Object
from gaudi_spec.apis.tools import TEXT_ARGUMENT, Origin, Tool, chosen, origins, without_built_in
from gaudi_spec.chat.options import ChatOptions


class _Function(Object):
    harmless: ClassVar = {"parsed_arguments"}

    name: str
    arguments: str | Json = "{}"


class _Call(Object):
    harmless: ClassVar = {"index", "extra_content"}

    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function

    @classmethod
    def _respelled(cls, fields: Json) -> Json:
        if fields.get("type") != "custom" or not isinstance(custom := fields.get("custom"), dict):
            return fields
        function = {"name": custom.get("name"), "arguments": {TEXT_ARGUMENT: custom.get("input", "")}}
        return {"id": fields.get("id"), "function": function}


class Message(Object):
    # Applications append the assistant's message as they got it.
    harmless: ClassVar = {"annotations", "parsed", "cache_control", "reasoning_details"}
    unsupported: ClassVar = {"audio": (), "function_call": (), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None


class _Tool(Object):
    harmless: ClassVar = {"cache_control", "defer_loading"}

    type: Literal["function", "custom"]
    function: Json

    @classmethod
    def _respelled(cls, fields: Json) -> Json:
        return {"type": "custom", "function": fields.get("custom")} if fields.get("type") == "custom" else fields

    @model_validator(mode="after")
    def _is_readable(self) -> _Tool:
        self.functions()
        return self

    def functions(self) -> list[tuple[Origin, Json]]:
        if self.type == "custom":
            return list(Tool.model_validate(self.function | {"type": "custom"}).functions())
        return [(Origin(str(self.function.get("name"))), self.function)]


class ChatPrompt(Object):
    """The fields that make the prompt, which /tokenize takes too."""

    messages: Annotated[Items[Message], Field(min_length=1)]
    tools: Annotated[Items[_Tool], BeforeValidator(without_built_in)] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    # vLLM's
    chat_template_kwargs: Json = {}
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    thinking_token_budget: Length | None = None

    @field_validator("messages")
    @classmethod
    def _with_content(cls, messages: list[Message]) -> list[Message]:
        if any(one.role != "assistant" and "content" not in one.model_fields_set for one in messages):
            raise ValueError("Only the assistant's messages may lack a content")
        return messages

    def chat_messages(self) -> list[Json]:
        return [message.model_dump(exclude_none=True) for message in self.messages]

    def options(self) -> ChatOptions:
        continued, opened = self.continue_final_message, self.add_generation_prompt
        if opened is not None:
            if opened == continued or not (opened or self.messages[-1].role == "assistant"):
                message = "The prompt either opens a new turn or continues the assistant's. Drop add_generation_prompt."
                raise ApiError(400, message, code="unsupported_parameter", param="add_generation_prompt")
            continued = not opened
        return ChatOptions(
            *chosen([function for tool in self.tools for _, function in tool.functions()], self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=continued,
            reasoning_budget=self.thinking_token_budget,
        )


class ChatBody(ChoicesBody, ChatPrompt):
    harmless: ClassVar = ChoicesBody.harmless | {"prediction", "verbosity"}
    unsupported: ClassVar = ChoicesBody.unsupported | {
        **dict.fromkeys(("audio", "web_search_options"), ()),
        "documents": ([],),
        "add_special_tokens": (False,),
        "function_call": ("none",),
        "modalities": (["text"],),
    }

    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def query(self, flags: Mapping[str, Any]) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        settings = self._settings(flags, constraint_of(self.response_format))
        settings = replace(settings, logprobs=self.top_logprobs if self.logprobs else None)
        query = self._query([self.chat_messages()], "messages", settings, self.options())
        return replace(query, samples=self.n, origins=origins(one for tool in self.tools for one in tool.functions()))


class ChatWriter(ChoicesWriter):
    _prefix, _whole_object, _chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def chunks(self, event: Event) -> Iterator[Json]:
        if event.first:
            delta = {"role": "assistant", "content": ""}
            yield self._chunk({"index": event.choice.index, "delta": delta, "logprobs": None, "finish_reason": None})
        yield from super().chunks(event)

    def _content(self, event: Event) -> Json:
        message = {"role": "assistant", "refusal": None} | _texts(event)
        if calls := event.choice.calls:
            message |= {"content": message["content"] or None, "tool_calls": [_call(part, part.text) for part in calls]}
        return {"message": message}

    def _delta(self, event: Event) -> Json:
        delta = _texts(event)
        if calls := [one for one in event.deltas if one.part.kind == "call"]:
            delta["tool_calls"] = [
                {"index": event.choice.calls.index(part)}
                | (_call(part, text) if opens else {"function": {"arguments": text}})
                for part, text, opens, _ in calls
            ]
        return {"delta": delta}

    def _logprobs(self, event: Event) -> Json:
        return {"content": self._scored(event.tokens), "refusal": None}


def _texts(event: Event) -> dict[str, Any]:
    text, reasoning = (
        "".join(one.text for one in event.deltas if one.part.kind == kind) for kind in ("text", "reasoning")
    )
    return {"content": text} | ({"reasoning_content": reasoning} if reasoning else {})


def _call(part: AnswerPart, text: str) -> Json:
    if part.tool.custom:
        return {"id": part.call_id, "type": "custom", "custom": {"name": part.tool.name, "input": text}}
    return {"id": part.call_id, "type": "function", "function": {"name": part.tool.name, "arguments": text}}
