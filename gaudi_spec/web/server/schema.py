"""The bodies of requests. A parameter is honoured, or asks for nothing, or is refused."""

from __future__ import annotations

from abc import abstractmethod
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from gaudi_spec.chat.messages import join_parts
from gaudi_spec.decoding.settings import MAX_LOGPROBS, Settings
from gaudi_spec.engine.prompts import Prompt
from gaudi_spec.runners.base import MAX_DRAFTS
from gaudi_spec.web.server.errors import ApiError

_INT32 = 2**31 - 1
_MOST_STOPS, _LONGEST_STOP = 16, 256  # they are matched at every token, on the thread that decodes for everyone

_Count = Annotated[int, Field(ge=1, le=_INT32)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Stop = Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    # Parameters that are not implemented, and for each the values that ask for nothing. Clients send these unasked.
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_idle(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value not in (None, *cls.idle.get(name, ()))}


class _StreamOptions(_Object):
    idle: ClassVar = {"include_obfuscation": (False,)}
    include_usage: bool = False


class Body(_Object):
    """What the two endpoints share."""

    idle: ClassVar = {"frequency_penalty": (0,), "presence_penalty": (0,), "logit_bias": ({},)}
    prompt_field: ClassVar[str]

    model: str | None = None
    n: _Count = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: _Share = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[_Stop], Field(max_length=_MOST_STOPS, fail_fast=True)] = []
    user: str = ""  # a label for the provider's own records, of which we keep none
    # Beyond OpenAI's; the first five have vLLM's names.
    top_k: Annotated[int, Field(ge=-1, le=_INT32)] = 0
    min_p: _Share = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    min_tokens: Annotated[int, Field(ge=0, le=_INT32)] = 0
    ignore_eos: bool = False
    num_assistant_tokens: Annotated[int, Field(ge=0, le=MAX_DRAFTS)] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    @abstractmethod
    def prompts(self) -> Sequence[Prompt]: ...

    @property
    @abstractmethod
    def length(self) -> int:
        """The most new tokens of a choice."""

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many are listed beside each token's log-probability; None for no log-probabilities."""

    def settings(self, defaults: Settings) -> Settings:
        """`defaults` says how the server drafts."""
        if self.min_tokens > self.length:
            raise ApiError(400, f"min_tokens must not exceed max_tokens, which is {self.length}.", param="min_tokens")
        drafts = self.num_assistant_tokens
        return replace(
            defaults,
            max_new_tokens=self.length,
            min_new_tokens=self.min_tokens,
            do_sample=self.temperature > 0,
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            logprobs=self.alternatives,
            num_assistant_tokens=defaults.num_assistant_tokens if drafts is None else drafts,
        )


class TextBody(Body):
    idle: ClassVar = Body.idle | {"best_of": (1,), "echo": (False,), "suffix": ("",)}
    prompt_field = "prompt"

    prompt: list[Any]
    max_tokens: _Count = 16
    logprobs: _Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        for prompts in ([prompt], prompt):
            if isinstance(prompts, list) and prompts and all(isinstance(one, str) or _is_ids(one) for one in prompts):
                return prompts
        raise ValueError("Give a text, a list of token ids, or a list of those")

    @property
    def prompts(self) -> Sequence[Prompt]:
        return self.prompt

    @property
    def length(self) -> int:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class _Message(_Object):
    # Applications append the assistant's message as they got it.
    idle: ClassVar = {"annotations": ([],), "tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise ValueError('Only parts of the type "text" are supported')
        return join_parts([_TextPart.model_validate(part).model_dump() for part in content])


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class ChatBody(Body):
    idle: ClassVar = Body.idle | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
    }
    prompt_field = "messages"

    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0

    def model_post_init(self, _: Any) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.max_tokens not in (None, self.length):
            raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one of them.", param="max_tokens")

    @property
    def prompts(self) -> Sequence[Prompt]:
        roles = {"developer": "system"}  # OpenAI's newer name, which chat templates do not know
        return [[{"role": roles.get(one.role, one.role), "content": one.content} for one in self.messages]]

    @property
    def length(self) -> int:
        return self.max_completion_tokens or self.max_tokens or _INT32  # the context cuts it

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


_Kind = TypeVar("_Kind", bound=Body)


def parse(kind: type[_Kind], content: bytes) -> _Kind:
    try:
        fields = from_json(content.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON in UTF-8: {error}.", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False, include_input=False)[0]) from None


def _refusal(fault: Mapping[str, Any]) -> ApiError:
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
    if fault["type"] == "extra_forbidden":
        return ApiError(
            400, f"This server does not support {param}. Drop it.", code="unsupported_parameter", param=param
        )
    if fault["type"] == "missing":
        return ApiError(400, f"{param} is missing.", code="missing_required_parameter", param=param)
    reason = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
    return ApiError(400, f"{param}: {reason.removeprefix('Value error, ')}.", code="invalid_value", param=param)


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(type(token) is int for token in prompt)
