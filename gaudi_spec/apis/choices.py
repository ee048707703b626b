"""What OpenAI's completions and chat completions share: a list of choices, with usage."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal

from gaudi_spec.apis.answer import Answer, Event, StreamWriter, new_id
from gaudi_spec.apis.generation import Count, GenerationBody, JsonFormat
from gaudi_spec.apis.schema import Json, Object

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "tool_calls": "tool_calls", None: None}


class _StreamOptions(Object):
    harmless: ClassVar = {"include_obfuscation"}

    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's


class _NamedSchema(JsonFormat):
    type: Literal["json_schema"] = "json_schema"


class _ResponseFormat(JsonFormat):
    json_schema: _NamedSchema | None = None

    def json_schema_or_none(self) -> Json | None:
        nested = self.json_schema if self.type == "json_schema" else None
        return nested.json_schema_or_none() if nested else super().json_schema_or_none()


class ChoicesBody(GenerationBody):
    n: Count = 1
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat | None = None


class ChoicesWriter(StreamWriter):
    _prefix: ClassVar[str]
    _whole_object: ClassVar[str]
    _chunk_object: ClassVar[str]

    def __init__(self, answer: Answer, body: ChoicesBody) -> None:
        super().__init__(answer)
        self._head = {"id": new_id(self._prefix), "created": answer.created, "model": answer.model}
        self._options = body.stream_options

    def whole(self, events: list[Event]) -> Json:
        choices = [self._choice(event, self._content(event)) for event in events]
        return self._head | {"object": self._whole_object, "choices": choices, "usage": self._usage()}

    def chunks(self, event: Event) -> Iterator[Json]:
        choice = self._choice(event, self._delta(event))
        if event.deltas or event.finish or choice["logprobs"] or (event.first and self.answer.query.echo):
            yield self._chunk(choice)

    def closing(self) -> list[Json]:
        return [self._chunk() | {"usage": self._usage()}] if self._options.include_usage else []

    def _chunk(self, *choices: Json) -> Json:
        usage: Json = {"usage": None} if self._options.include_usage else {}
        usage |= {"usage": self._usage()} if self._options.continuous_usage_stats else {}
        return self._head | {"object": self._chunk_object, "choices": choices} | usage

    def _choice(self, event: Event, content: Json) -> Json:
        logprobs = None if self.answer.query.settings.logprobs is None else self._logprobs(event)
        reason = _FINISH_REASONS[event.finish]
        return {"index": event.choice.index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        usage = self.answer.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.new,
            "total_tokens": usage.prompt + usage.new,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning,
                "accepted_prediction_tokens": usage.accepted,
                "rejected_prediction_tokens": usage.rejected,
            },
        }

    @abstractmethod
    def _content(self, event: Event) -> Json: ...

    @abstractmethod
    def _delta(self, event: Event) -> Json: ...

    @abstractmethod
    def _logprobs(self, event: Event) -> Json: ...
