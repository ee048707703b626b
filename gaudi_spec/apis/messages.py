"""Anthropic's /v1/messages."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from gaudi_spec.apis.answer import Answer, AnswerPart, Event, StreamWriter, new_id
from gaudi_spec.apis.errors import ApiError
from gaudi_spec.apis.generation import GenerationBody, JsonFormat, Length, Stops, constraint_of
from gaudi_spec.apis.query import Query, encoding
from gaudi_spec.apis.schema import Content, Items, Json, Object, Text
from gaudi_spec.apis.tools import built_in, without_built_in
from gaudi_spec.chat.messages import join_parts
from gaudi_spec.chat.options import ChatOptions

if TYPE_CHECKING:
    from gaudi_spec.engine.prompts import PromptEncoder

_STOP_REASONS = {"eos": "end_turn", "stop": "stop_sequence", "length": "max_tokens", "tool_calls": "tool_use"}
_OPAQUE = ("redacted_thinking", "server_tool_use")
_SIGNATURE = "unsigned"  # some clients do not send back reasoning that has none
_BILLING = "x-anthropic-billing-header:"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _as_blocks(content: Any) -> Any:
    """Without those that only Anthropic's own servers can read."""
    if not isinstance(content, list):
        return [{"type": "text", "text": content}] if isinstance(content, str) else content
    kinds = (block.get("type") if isinstance(block, dict) else None for block in content)
    return [
        _as_text(block) for block, kind in zip(content, kinds, strict=True) if not (kind in _OPAQUE or built_in(kind))
    ]


def _as_text(block: Any) -> Any:
    """A block of another type that holds only text, as a text block."""
    kind = block.get("type") if isinstance(block, dict) else None
    if kind == "tool_reference":
        return {"type": "text", "text": f"The tool {block.get('tool_name')} can be called."}
    if kind == "compaction":
        return {"type": "text", "text": block.get("content") or ""}
    if kind == "document" and isinstance(source := block.get("source"), dict) and source.get("type") == "text":
        texts = (block.get("title"), block.get("context"), source.get("data"))
    elif kind == "search_result":
        texts = (block.get("title"), block.get("source"), join_parts(block.get("content")))
    else:
        return block
    return {"type": "text", "text": "\n".join(map(str, filter(None, texts)))}


def _without_billing(system: Any) -> Any:
    """Anthropic's agent opens with a line that differs for each conversation, so no two would share a prefix."""
    if isinstance(system, str):
        return system.partition("\n")[2] if system.startswith(_BILLING) else system
    first = system[0] if isinstance(system, list) and system else None
    if not (isinstance(first, dict) and isinstance(first.get("text"), str)):
        return system
    rest = _without_billing(first["text"])
    return [first | {"text": rest}, *system[1:]] if rest else system[1:]


class _Block(Object):
    harmless: ClassVar = {"cache_control", "citations", "signature", "caller", "parsed_output", "source", "title"}

    type: Literal["text", "thinking", "tool_use", "tool_result", "image", "document"]
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: Json = {}
    tool_use_id: str | None = None
    content: Annotated[Content, BeforeValidator(_as_blocks)] = []
    is_error: bool = False

    def as_result(self) -> Json:
        parts = self.content or [{"type": "text", "text": ""}]
        if self.is_error:
            first = parts[0].get("text")
            parts = [{"text": f"Error: {first}"}, *parts[1:]] if first is not None else [{"text": "Error:"}, *parts]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": join_parts(parts)}


class _Message(Object):
    harmless: ClassVar = {"cache_control"}

    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[_Block], BeforeValidator(_as_blocks)]

    def as_openai(self) -> Iterator[Json]:
        """There each result of a tool is a message of its own."""
        blocks: defaultdict[str, list[_Block]] = defaultdict(list)
        for block in self.content:
            blocks["text" if block.type in ("image", "document") else block.type].append(block)
        yield from (result.as_result() for result in blocks["tool_result"])
        if len(blocks["tool_result"]) < max(len(self.content), 1):
            parts = [{"type": one.type} | ({"text": one.text} if one.type == "text" else {}) for one in blocks["text"]]
            yield {
                "role": self.role,
                "content": join_parts(parts),
                "reasoning_content": "".join(one.thinking for one in blocks["thinking"]) or None,
                "tool_calls": [
                    {"id": one.id, "function": {"name": one.name, "arguments": one.input}} for one in blocks["tool_use"]
                ],
            }


class _AnthropicTool(Object):
    harmless: ClassVar = {"cache_control", "eager_input_streaming", "defer_loading", "allowed_callers"}

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    parameters: Json = Field(alias="input_schema")
    strict: bool | None = None
    input_examples: Items[Json] = []

    def as_openai(self) -> Json:
        function = self.model_dump(exclude_none=True, exclude={"type", "input_examples"})
        examples = [f"Example: {json.dumps(one, ensure_ascii=False)}" for one in self.input_examples]
        return function | ({"description": "\n".join(filter(None, (self.description, *examples)))} if examples else {})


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
    format: JsonFormat | None = None


class CountBody(GenerationBody):
    """To count tokens, no length is needed."""

    harmless: ClassVar = GenerationBody.harmless | {
        "cache_control",
        "inference_geo",
        "speed",
        "diagnostics",
        "context_management",
    }
    unsupported: ClassVar = GenerationBody.unsupported | {"container": (), "mcp_servers": ([],)}

    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: Annotated[Text, BeforeValidator(_without_billing)] = ""
    stop_sequences: Stops = []
    tools: Annotated[Items[_AnthropicTool], BeforeValidator(without_built_in)] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: JsonFormat | None = None  # the older place of output_config.format
    chat_template_kwargs: Json = {}

    def query(self, flags: Mapping[str, Any]) -> Query:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += [one for message in self.messages for one in message.as_openai()]
        thinks = self.thinking and self.thinking.type != "disabled"
        chat = ChatOptions(
            tools=[tool.as_openai() for tool in self.tools],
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
                    yield from _ending_of(self._choice.parts[part.index - 1])
                yield {"type": "content_block_start", "index": part.index, "content_block": _block(part, empty=True)}
            kind, field = _DELTAS[part.kind]
            yield {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, field: text}}
        if event.finish and self._choice.parts:
            yield from _ending_of(self._choice.parts[-1])

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.for_anthropic()]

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


def _ending_of(part: AnswerPart) -> Iterator[Json]:
    if part.kind == "reasoning":
        delta = {"type": "signature_delta", "signature": _SIGNATURE}
        yield {"type": "content_block_delta", "index": part.index, "delta": delta}
    yield {"type": "content_block_stop", "index": part.index}


def _block(part: AnswerPart, empty: bool = False) -> Json:
    if part.kind == "call":
        arguments = part.call.arguments if part.call and not empty else {}
        return {"type": "tool_use", "id": part.call_id, "name": part.tool.name, "input": arguments}
    text = "" if empty else part.text
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": "" if empty else _SIGNATURE}
    return {"type": "text", "text": text}
