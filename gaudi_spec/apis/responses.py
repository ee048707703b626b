"""OpenAI's /v1/responses, without stored state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from gaudi_spec.apis.answer import Answer, Event, Part, StreamWriter, new_id
from gaudi_spec.apis.errors import ApiError, invalid
from gaudi_spec.apis.generation import Alternatives, Format, Generation, constraint_of
from gaudi_spec.apis.query import Query
from gaudi_spec.apis.schema import Items, Json, Object, Text
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.decoding.request import Token

_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Item(Object):
    harmless: ClassVar = {"id", "status", "phase", "summary", "encrypted_content", "parsed_arguments"}

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Text = ""


class _Tool(Object):
    unsupported: ClassVar = {"defer_loading": (False,)}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _TextOptions(Object):
    unsupported: ClassVar = {"verbosity": ("medium",)}

    format: Format | None = None


class _Reasoning(Object):
    harmless: ClassVar = {"summary", "generate_summary"}  # the reasoning comes whole

    effort: str | None = None


class ResponsesBody(Generation):
    harmless: ClassVar = Generation.harmless | {"stream_options", "max_tool_calls"}  # it limits only built-in tools
    unsupported: ClassVar = Generation.unsupported | {
        "conversation": (),
        "background": (False,),
        "context_management": ([],),
        "truncation": ("disabled",),
    }

    input: Annotated[
        Items[_Item],
        Field(min_length=1),
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ]
    instructions: str | None = None
    tools: Items[_Tool] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    chat_template_kwargs: Json = {}
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []  # none is encrypted
    top_logprobs: Alternatives = 0

    def query(self, flags: Mapping[str, Any]) -> Query:
        choice = self.tool_choice
        if isinstance(choice, dict):
            choice = {"type": choice.get("type"), "function": {"name": choice.get("name")}}
        chat = ChatOptions(
            tools=[tool.model_dump(exclude_none=True, exclude={"type"}) for tool in self.tools],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            continue_final_message=None if self.input[-1].type == "message" else False,
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        settings = self._settings(flags, constraint_of(self.text.format))
        settings = replace(settings, logprobs=self.top_logprobs if scored else None)
        return self._query([self._messages()], "input", settings, chat)

    def _messages(self) -> list[Json]:
        """An assistant's turn comes as several items: its reasoning, its text and each call."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self.input):
            if missing := [name for name in _NEEDED[item.type] if name not in item.model_fields_set]:
                raise invalid(f"input[{index}].{missing[0]}", f"input[{index}].{missing[0]} is missing.")
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif item.role != "assistant":
                messages.append({"role": item.role, "content": item.content})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                turn = messages[-1]
                if item.type == "function_call":
                    function = {"name": item.name, "arguments": item.arguments}
                    turn.setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
                elif item.content:
                    field = "content" if item.type == "message" else "reasoning_content"
                    turn[field] = "\n".join(filter(None, (turn.get(field), item.content)))
        return messages


class ResponsesWriter(StreamWriter):
    named = True

    def __init__(self, answer: Answer, body: ResponsesBody) -> None:
        super().__init__(answer)
        (self._choice,) = answer.choices
        self._id = new_id("")
        self._numbers = count()
        self._created = False
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": answer.created,
            "model": answer.model,
            "error": None,
            "incomplete_details": None,
            "metadata": {},
            "temperature": self._choice.request.settings.temperature,
            "top_p": self._choice.request.settings.top_p,
            "tools": [tool.model_dump() for tool in body.tools],
            **body.model_dump(
                include={
                    "instructions",
                    "max_output_tokens",
                    "tool_choice",
                    "parallel_tool_calls",
                }
            ),
        }

    def whole(self, events: list[Event]) -> Json:
        usage, cut = self.answer.usage(), self._choice.finish == "length"
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(part) for part in self._choice.parts],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.new,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.new,
            },
        }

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
        response = self.whole([])
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> Json:
        # The published event is flat, but OpenAI's client raises only for a nested "error".
        fields = {"code": error.code, "message": str(error), "param": error.param}
        return {"type": "error", "sequence_number": next(self._numbers)} | fields | error.for_openai()

    def _open(self, part: Part) -> Iterator[Json]:
        empty: Json = {"arguments": ""} if part.call else {"content": []}
        item = self._item(part) | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=part.index, item=item)
        if not part.call:
            yield self._event("content_part.added", **self._place(part), part=self._content(Part(0, part.kind)))

    def _close(self, part: Part) -> Iterator[Json]:
        yield self._text_event(part, "done", part.tokens, **{"arguments" if part.call else "text": part.text})
        if not part.call:
            yield self._event("content_part.done", **self._place(part), part=self._content(part))
        yield self._event("output_item.done", output_index=part.index, item=self._item(part))

    def _item(self, part: Part) -> Json:
        cut = self._choice.finish == "length" and part is self._choice.parts[-1] and not part.call
        item = {"id": self._place(part)["item_id"], "status": "incomplete" if cut else "completed"}
        if part.call:
            return item | {
                "type": "function_call",
                "call_id": part.call.id,
                "name": part.call.name,
                "arguments": part.text,
            }
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._content(part)]}
        return item | {"type": "message", "role": "assistant", "content": [self._content(part)]}

    def _place(self, part: Part) -> Json:
        place = {"item_id": f"{_ID_PREFIXES[part.kind]}_{self._id}{part.index}", "output_index": part.index}
        return place if part.call else place | {"content_index": 0}

    def _text_event(self, part: Part, step: str, tokens: list[Token], **fields: Any) -> Json:
        fields |= {"logprobs": self._scored(tokens, with_bytes=False)} if part.kind == "text" else {}
        return self._event(f"{_TEXT_EVENTS[part.kind]}.{step}", **self._place(part), **fields)

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _content(self, part: Part) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": part.text}
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": self._scored(part.tokens)}
