"""Gemini's generateContent, as its batch files hold it. The server has no route for it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic.alias_generators import to_snake

from gaudi_spec.apis.answer import Answer, AnswerPart, Event, Writer, new_id
from gaudi_spec.apis.errors import invalid
from gaudi_spec.apis.generation import Count, GenerationBody, Length, Stops
from gaudi_spec.apis.query import Query
from gaudi_spec.apis.schema import Items, Json, Object
from gaudi_spec.chat.options import ChatOptions

_FINISH_REASONS = {"length": "MAX_TOKENS"}  # any other is STOP
_MODES = {"AUTO": "auto", "VALIDATED": "auto", "MODE_UNSPECIFIED": "auto", "ANY": "required", "NONE": "none"}
_Upper = BeforeValidator(lambda text: text.upper() if isinstance(text, str) else text)
_Listed = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
_Worded = BeforeValidator(lambda given: {"parts": [{"text": given}]} if isinstance(given, str) else given)


class _Proto(Object):
    """Its JSON has each field in camel case or in snake case."""

    @classmethod
    def _respelled(cls, fields: Json) -> Json:
        return {to_snake(name): value for name, value in super()._respelled(fields).items()}


class _GeminiCall(_Proto):
    id: str | None = None
    name: str
    args: Json = {}


class _Result(_Proto):
    unsupported: ClassVar = {"parts": ([],)}

    id: str | None = None
    name: str
    response: Json = {}


class _Part(_Proto):
    harmless: ClassVar = {"thought_signature"}
    unsupported: ClassVar = dict.fromkeys(("inline_data", "file_data", "executable_code", "code_execution_result"), ())

    text: str = ""
    thought: bool = False
    function_call: _GeminiCall | None = None
    function_response: _Result | None = None


class _Content(_Proto):
    role: Literal["user", "model", "system", "function", "tool"] = "user"
    parts: Annotated[Items[_Part], _Listed]

    def text(self, *, thought: bool = False) -> str:
        return "\n".join(part.text for part in self.parts if part.text and part.thought == thought)

    def as_openai(self) -> Iterator[Json]:
        results = [part.function_response for part in self.parts if part.function_response]
        for one in results:
            content = json.dumps(one.response, ensure_ascii=False)
            yield {"role": "tool", "tool_call_id": one.id, "name": one.name, "content": content}
        if len(results) < max(len(self.parts), 1):
            calls = [part.function_call for part in self.parts if part.function_call]
            yield {
                "role": {"model": "assistant", "system": "system"}.get(self.role, "user"),
                "content": self.text(),
                "reasoning_content": self.text(thought=True) or None,
                "tool_calls": [{"id": one.id, "function": {"name": one.name, "arguments": one.args}} for one in calls],
            }


class _GeminiFunction(_Proto):
    harmless: ClassVar = {"response", "response_json_schema"}

    name: str
    description: str | None = None
    parameters: Json | None = None
    parameters_json_schema: Json | None = None

    def as_openai(self) -> Json:
        parameters = self.parameters_json_schema or _json_schema(self.parameters)
        return {"name": self.name, "description": self.description, "parameters": parameters}


class _GeminiTool(_Proto):
    unsupported: ClassVar = dict.fromkeys(
        (
            *("google_search", "google_search_retrieval", "google_maps", "retrieval"),
            *("code_execution", "url_context", "computer_use", "file_search"),
        ),
        (),
    )

    function_declarations: Items[_GeminiFunction] = []


class _Calling(_Proto):
    mode: Annotated[Literal["AUTO", "VALIDATED", "MODE_UNSPECIFIED", "ANY", "NONE"], _Upper] = "AUTO"
    allowed_function_names: Items[str] = []


class _ToolConfig(_Proto):
    function_calling_config: _Calling = _Calling()


class _GeminiThinking(_Proto):
    include_thoughts: bool = False
    thinking_budget: Annotated[int, Field(ge=-1)] = -1  # as much as it likes
    thinking_level: str = ""


class _Config(_Proto):
    """What OpenAI's body has under the same name, `GeminiBody` takes from here."""

    harmless: ClassVar = {"media_resolution"}
    unsupported: ClassVar = {
        **dict.fromkeys(("speech_config", "image_config"), ()),
        **dict.fromkeys(("response_logprobs", "logprobs"), (False,)),
        "response_modalities": ([], ["TEXT"], ["text"]),
    }

    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    seed: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    max_output_tokens: Length | None = None
    stop_sequences: Stops = []
    candidate_count: Count = 1
    response_mime_type: Literal["text/plain", "application/json", "text/x.enum"] = "text/plain"
    response_schema: Json | None = None
    response_json_schema: Json | None = None
    thinking_config: _GeminiThinking = _GeminiThinking()

    def constraint(self) -> Json:
        schema = self.response_json_schema or _json_schema(self.response_schema)
        if self.response_mime_type != "text/x.enum":
            any_json = self.response_mime_type == "application/json"
            return {"json_schema": schema or {}} if schema or any_json else {}
        if not (schema and schema.get("enum")):
            raise invalid("generation_config.response_schema", 'text/x.enum needs a schema with an "enum".')
        return {"choices": schema["enum"]}


class GeminiBody(_Proto, GenerationBody):
    harmless: ClassVar = GenerationBody.harmless | {"safety_settings", "labels"}
    unsupported: ClassVar = GenerationBody.unsupported | {"cached_content": ()}

    contents: Annotated[Items[Annotated[_Content, _Worded]], Field(min_length=1), _Listed]
    system_instruction: Annotated[_Content, _Worded] | None = None
    tools: Annotated[Items[_GeminiTool], _Listed] = []
    tool_config: _ToolConfig = _ToolConfig()
    generation_config: _Config = _Config()

    @classmethod
    def _respelled(cls, fields: Json) -> Json:
        fields = super()._respelled(fields)
        config = fields.get("generation_config")
        config = super()._respelled(config) if isinstance(config, dict) else {}
        if isinstance(count := config.get("top_k"), float) and count.is_integer():  # as Google's client writes it
            config["top_k"] = int(count)
        shared = config.keys() & GenerationBody.model_fields.keys() & _Config.model_fields.keys()
        return fields | {name: config[name] for name in shared} | {"stop": config.get("stop_sequences")}

    def query(self, flags: Mapping[str, Any]) -> Query:
        config, calling = self.generation_config, self.tool_config.function_calling_config
        messages = [{"role": "system", "content": self.system_instruction.text()}] if self.system_instruction else []
        messages += [one for content in self.contents for one in content.as_openai()]
        functions = [one for tool in self.tools for one in tool.function_declarations]
        allowed = calling.allowed_function_names or [one.name for one in functions]
        strict = {"strict": True} if calling.mode == "VALIDATED" else {}
        budget = config.thinking_config.thinking_budget
        chat = ChatOptions(
            tools=[one.as_openai() | strict for one in functions if one.name in allowed],
            tool_choice=_MODES[calling.mode],
            reasoning_effort="none" if budget == 0 else config.thinking_config.thinking_level.lower() or None,
            reasoning_budget=budget if budget > 0 else None,
        )
        query = self._query([messages], "contents", self._settings(flags, config.constraint()), chat)
        return replace(query, samples=config.candidate_count)


class GeminiWriter(Writer):
    def __init__(self, answer: Answer, body: GeminiBody) -> None:
        super().__init__(answer)
        self._with_thoughts = body.generation_config.thinking_config.include_thoughts

    def whole(self, events: list[Event]) -> Json:
        usage = self.answer.usage()
        candidates = [
            {
                "index": choice.index,
                "content": {
                    "role": "model",
                    "parts": [_part(one) for one in choice.parts if self._with_thoughts or one.kind != "reasoning"],
                },
                "finishReason": _FINISH_REASONS.get(str(choice.finish), "STOP"),
            }
            for choice in self.answer.choices
        ]
        counts = {
            "promptTokenCount": usage.prompt,
            "cachedContentTokenCount": usage.cached,
            "candidatesTokenCount": usage.new - usage.reasoning,
            "thoughtsTokenCount": usage.reasoning,
            "totalTokenCount": usage.prompt + usage.new,
        }
        model = self.answer.model
        return {"candidates": candidates, "usageMetadata": counts, "modelVersion": model, "responseId": new_id("")}


def _part(part: AnswerPart) -> Json:
    if part.call:
        return {"functionCall": {"id": part.call.id, "name": part.call.name, "args": part.call.arguments}}
    return {"text": part.text} | ({"thought": True} if part.kind == "reasoning" else {})


def _json_schema(given: Any) -> Any:
    """From Gemini's subset of OpenAPI: types in capitals, `nullable`, an order of properties, and counts as texts."""
    if not isinstance(given, dict):
        return given
    schema = {re.sub(r"_(.)", lambda match: match[1].upper(), key): value for key, value in given.items()}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            schema[key] = value.lower()
        elif key == "items":
            schema[key] = _json_schema(value)
        elif key == "anyOf" and isinstance(value, list):
            schema[key] = list(map(_json_schema, value))
        elif key == "properties" and isinstance(value, dict):
            order = schema.get("propertyOrdering")
            first = [name for name in order if name in list(value)] if isinstance(order, list) else []
            schema[key] = {name: _json_schema(value[name]) for name in (*first, *value)}
        elif key.startswith(("min", "max")) and isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
            schema[key] = int(value)
    nullable = schema.get("nullable")
    schema = {key: value for key, value in schema.items() if key not in ("nullable", "propertyOrdering", "example")}
    if schema.get("format") in ("enum", "int32", "int64", "float", "double"):
        del schema["format"]
    return {"anyOf": [schema, {"type": "null"}]} if nullable else schema
