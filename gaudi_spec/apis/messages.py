"""Anthropic's /v1/messages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from gaudi_spec.apis.answer import Answer, Event, Part, StreamWriter, new_id
from gaudi_spec.apis.errors import ApiError
from gaudi_spec.apis.generation import Format, Generation, Length, Stops, constraint_of
from gaudi_spec.apis.query import Query, encoding
from gaudi_spec.apis.schema import Items, Json, Object, Text
from gaudi_spec.chat.messages import join_parts
from gaudi_spec.chat.options import ChatOptions

if TYPE_CHECKING:
    from gaudi_spec.engine.prompts import PromptEncoder

_STOP_REASONS = {"eos": "end_turn", "stop": "stop_sequence", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Block(Object):
    harmless: ClassVar = {"cache_control", "citations", "signature", "caller", "parsed_output"}

    type: Literal["text", "thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: Json = {}
    tool_use_id: str | None = None
    content: Text = ""
    is_error: bool = False


class _Message(Object):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        Items[_Block],
        BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
    ]

    def as_openai(self) -> Iterator[Json]:
        """There each result of a tool is a message of its own."""
        blocks: defaultdict[str, list[_Block]] = defaultdict(list)
        for block in self.content:
            blocks[block.type].append(block)
        for result in blocks["tool_result"]:
            content = f"Error: {result.content}" if result.is_error else result.content
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if len(blocks["tool_result"]) < max(len(self.content), 1):
            yield {
                "role": self.role,
                "content": join_parts([{"type": "text", "text": one.text} for one in blocks["text"]]),
                "reasoning_content": "".join(one.thinking for one in blocks["thinking"]) or None,
                "tool_calls": [
                    {"id": one.id, "function": {"name": one.name, "arguments": one.input}} for one in blocks["tool_use"]
                ],
            }


class _Tool(Object):
    harmless: ClassVar = {"cache_control", "eager_input_streaming"}
    unsupported: ClassVar = {"defer_loading": (False,), "input_examples": ([],)}

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    parameters: Json = Field(alias="input_schema")
    strict: bool | None = None


class _ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_openai(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _Thinking(Object):
    harmless: ClassVar = {"display"}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Length | None = None


class _OutputConfig(Object):
    effort: str | None = None
    format: Format | None = None


class CountBody(Generation):
    """To count tokens, no length is needed."""

    harmless: ClassVar = Generation.harmless | {"cache_control", "inference_geo", "speed", "diagnostics"}
    unsupported: ClassVar = Generation.unsupported | {"container": (), "mcp_servers": ([],)}

    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: Text = ""
    stop_sequences: Stops = []
    tools: Items[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: Format | None = None  # the older place of output_config.format
    chat_template_kwargs: Json = {}

    def query(self, flags: Mapping[str, Any]) -> Query:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += [one for message in self.messages for one in message.as_openai()]
        thinks = self.thinking and self.thinking.type != "disabled"
        chat = ChatOptions(
            tools=[tool.model_dump(exclude_none=True, exclude={"type"}) for tool in self.tools],
            tool_choice=self.tool_choice.as_openai(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            chat_template_kwargs=({"enable_thinking": True} if thinks else {}) | self.chat_template_kwargs,
            reasoning_effort="none" if self.thinking and not thinks else self.output_config.effort,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
        )
        settings = self._settings(flags, constraint_of(self.output_config.format or self.output_format))
        if "stop_sequences" in self.model_fields_set:
            settings = replace(settings, stop=self.stop_sequences + self.stop)
        return self._query([messages], "messages", settings, chat)

    def answer(self, encoder: PromptEncoder) -> Json:
        query = self.query({})
        with encoding(encoder, query.field, query.chat):
            return {"input_tokens": len(encoder.encode(query.prompts[0], chat=query.chat or True))}


class MessagesBody(CountBody):
    max_tokens: Length


class MessagesWriter(StreamWriter):
    named = True

    def __init__(self, answer: Answer, body: MessagesBody) -> None:
        super().__init__(answer)
        (self._choice,) = answer.choices
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": answer.model}

    def whole(self, events: list[Event]) -> Json:
        content = [_block(part) for part in self._choice.parts]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    def chunks(self, event: Event) -> Iterator[Json]:
        if event.first:
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
            yield {"type": "message_start", "message": self._head | empty}
        for part, text, opens, _ in event.deltas:
            if opens:
                if part.index:
                    yield {"type": "content_block_stop", "index": part.index - 1}
                yield {"type": "content_block_start", "index": part.index, "content_block": _block(part, empty=True)}
            kind, field = _DELTAS[part.kind]
            yield {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, field: text}}
        if event.finish and self._choice.parts:
            yield {"type": "content_block_stop", "index": self._choice.parts[-1].index}

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> Json:
        return error.for_anthropic()

    def _ending(self) -> Json:
        assert self._choice.finish
        stop = None
        if self._choice.finish == "stop":
            completion = self._choice.completion
            written = b"".join(map(self.answer.spell, completion.token_ids)).decode(errors="replace")
            # The loop does not say which one it was. It follows the text; the reasoning may hold others.
            stop = max(self.answer.query.settings.stop, key=lambda one: written.rfind(completion.text[-8:] + one))
        return {"stop_reason": _STOP_REASONS[self._choice.finish], "stop_sequence": stop}

    def _usage(self) -> Json:
        usage = self.answer.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,  # Anthropic's three counts add up to the prompt
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.new,
        }


def _block(part: Part, empty: bool = False) -> Json:
    if part.call:
        arguments = {} if empty else part.call.arguments
        return {"type": "tool_use", "id": part.call.id, "name": part.call.name, "input": arguments}
    text = "" if empty else part.text
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
