"""OpenAI's /v1/chat/completions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from gaudi_spec.apis.answer import Event, Part
from gaudi_spec.apis.choices import ChoicesBody, ChoicesWriter
from gaudi_spec.apis.errors import ApiError
from gaudi_spec.apis.generation import Alternatives, Length, constraint_of
from gaudi_spec.apis.query import Query
from gaudi_spec.apis.schema import Items, Json, Object, Text
from gaudi_spec.chat.options import ChatOptions


class _Function(Object):
    harmless: ClassVar = {"parsed_arguments"}

    name: str
    arguments: str | Json = "{}"


class _Call(Object):
    harmless: ClassVar = {"index"}

    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class Message(Object):
    # Applications append the assistant's message as they got it.
    harmless: ClassVar = {"annotations", "parsed"}
    unsupported: ClassVar = {"audio": (), "function_call": (), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None


class _Tool(Object):
    type: Literal["function"]
    function: Json


class Conversation(Object):
    """The fields that make the prompt, which /tokenize takes too."""

    messages: Annotated[Items[Message], Field(min_length=1)]
    tools: Items[_Tool] = []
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
            tools=[tool.model_dump() for tool in self.tools],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=continued,
            reasoning_budget=self.thinking_token_budget,
        )


class ChatBody(ChoicesBody, Conversation):
    harmless: ClassVar = ChoicesBody.harmless | {"prediction"}
    unsupported: ClassVar = ChoicesBody.unsupported | {
        **dict.fromkeys(("audio", "web_search_options"), ()),
        "documents": ([],),
        "add_special_tokens": (False,),
        "function_call": ("none",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def query(self, flags: Mapping[str, Any]) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        settings = self._settings(flags, constraint_of(self.response_format))
        settings = replace(settings, logprobs=self.top_logprobs if self.logprobs else None)
        return replace(self._query([self.chat_messages()], "messages", settings, self.options()), samples=self.n)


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
            message |= {"content": message["content"] or None, "tool_calls": [_call(part) for part in calls]}
        return {"message": message}

    def _delta(self, event: Event) -> Json:
        delta = _texts(event)
        if calls := [one.part for one in event.deltas if one.part.call]:
            delta["tool_calls"] = [{"index": event.choice.calls.index(part)} | _call(part) for part in calls]
        return {"delta": delta}

    def _logprobs(self, event: Event) -> Json:
        return {"content": self._scored(event.tokens), "refusal": None}


def _texts(event: Event) -> dict[str, Any]:
    text, reasoning = (
        "".join(one.text for one in event.deltas if one.part.kind == kind) for kind in ("text", "reasoning")
    )
    return {"content": text} | ({"reasoning_content": reasoning} if reasoning else {})


def _call(part: Part) -> Json:
    assert part.call
    return {"id": part.call.id, "type": "function", "function": {"name": part.call.name, "arguments": part.text}}
