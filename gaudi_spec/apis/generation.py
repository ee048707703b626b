"""The fields that every API's request for text shares: sampling, constraints and drafting."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, Strict
from pydantic_core import from_json

from gaudi_spec.apis.errors import ApiError
from gaudi_spec.apis.query import Query
from gaudi_spec.apis.schema import Body, Items, Json, Object
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.decoding.settings import CONSTRAINTS, MAX_BIAS, MAX_LOGPROBS, Settings
from gaudi_spec.errors import first_line
from gaudi_spec.runners.base import MAX_DRAFTS, MAX_TREE_SIZE

if TYPE_CHECKING:
    from gaudi_spec.engine.prompts import Prompt

UNLIMITED = 2**31 - 1  # as a length: the context cuts it
_MOST_STOPS, _LONGEST_STOP = 16, 256  # they are matched at every token, on the thread that decodes for everyone
_LONGEST_GBNF = 1 << 14  # the converter is Python, and its time grows with the square of the number of rules
_AS_IN_SETTINGS = {  # fields of both
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "logit_bias", "num_assistant_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "tree_size"),
}


def _as_lark(grammar: str) -> str:
    """llama.cpp's clients, and most of vLLM's, send GBNF."""
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    lines = filter(None, map(str.strip, grammar.splitlines()))  # the check takes quadratic time over blank ones
    if not grammar or is_lark_syntax("\n".join(lines)):
        return grammar
    if len(grammar) > _LONGEST_GBNF:
        raise ValueError(f"A grammar in GBNF has at most {_LONGEST_GBNF:,} characters. Shorten it, or write it in Lark")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter has no error class of its own
        raise ValueError(f"It is neither Lark nor GBNF: {first_line(error)}") from None


Count = Annotated[int, Field(ge=1, le=UNLIMITED)]
Length = Annotated[int, Field(ge=0, le=UNLIMITED)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stops = Annotated[
    Items[Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]],
    Field(max_length=_MOST_STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = dict[
    Annotated[int, Strict(False), Field(ge=0, le=UNLIMITED)], Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]
]
_Schema = Annotated[Json, BeforeValidator(lambda schema: from_json(schema) if isinstance(schema, str) else schema)]
_Grammar = Annotated[str, AfterValidator(_as_lark)]
_Choices = Annotated[Items[str], Field(min_length=1)]


class JsonFormat(Object):
    """How an answer is to be JSON."""

    harmless: ClassVar = {"name", "description", "strict"}  # a schema is always enforced, and never shown

    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(default=None, alias="schema")

    def json_schema_or_none(self) -> Json | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.schema_ is None:
            raise ApiError(400, 'The format "json_schema" needs a "schema".', code="missing_required_parameter")
        return {"type": "object"} if self.schema_ is None else self.schema_


def constraint_of(output: JsonFormat | None) -> Json:
    """As a field of `Settings`."""
    schema = output and output.json_schema_or_none()
    return {} if schema is None else {"json_schema": schema}


class _StructuredOutputs(Object):
    """vLLM's."""

    unsupported: ClassVar = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_: _Schema | None = Field(default=None, alias="json")
    json_schema: _Schema | None = None
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: _Grammar | None = None


class GenerationBody(Body):
    harmless: ClassVar = {
        *("user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        *("keep_alive", "cache_prompt", "priority", "request_id", "guided_decoding_backend"),
        *("client_metadata", "reasoning_format"),
    }
    unsupported: ClassVar = {
        **dict.fromkeys(("moderation", "truncate_prompt_tokens", "allowed_token_ids", "prompt_logprobs"), ()),
        **dict.fromkeys(("chat_template", "guided_whitespace_pattern", "structural_tag"), ()),
        **dict.fromkeys(("stop_token_ids", "bad_words", "logits_processors", "lora"), ([],)),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "return_token_ids"), (False,)),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs"), (0,)),
        **dict.fromkeys(("best_of", "length_penalty", "typical_p", "repeat_penalty"), (1,)),
        **dict.fromkeys(("n_predict", "top_n_sigma"), (-1,)),
        "skip_special_tokens": (True,),
        # Some of the APIs have these. The others must not pass over them as unknown.
        **dict.fromkeys(("prompt", "messages", "input", "system", "instructions", "suffix"), ("",)),
        **dict.fromkeys(("tools", "functions", "stop_sequences"), ([],)),
        **dict.fromkeys(("response_format", "output_format"), ({"type": "text"},)),
        **dict.fromkeys(("text", "output_config", "reasoning", "thinking", "chat_template_kwargs"), ({},)),
        **dict.fromkeys(("reasoning_effort", "continue_final_message", "add_generation_prompt"), ()),
        **dict.fromkeys(("previous_response_id", "thinking_token_budget"), ()),
        **dict.fromkeys(("logprobs", "top_logprobs", "echo"), (False,)),
        **dict.fromkeys(("n", "parallel_tool_calls"), (1,)),
        "tool_choice": ("auto",),
        "options": ({},),  # Ollama's sampling
    }

    stream: bool = False
    cache_salt: str | None = None
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    max_output_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: _Share = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops = []
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: _Bias = {}
    num_assistant_tokens: Annotated[int, Field(ge=0, le=MAX_DRAFTS)] | None = None
    tree_size: Annotated[int, Field(ge=1, le=MAX_TREE_SIZE)] | None = None
    # vLLM's
    top_k: Annotated[int, Field(ge=-1, le=UNLIMITED)] = 0
    min_p: _Share = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    min_tokens: Length = 0
    ignore_eos: bool = False
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: _Grammar | None = None
    # llama.cpp's
    json_schema: _Schema | None = None
    grammar: _Grammar = ""
    # SGLang's
    regex: str | None = None
    ebnf: _Grammar | None = None

    @abstractmethod
    def query(self, flags: Mapping[str, Any]) -> Query:
        """`flags` are fields of `Settings`, for what the body does not set."""

    def _query(
        self, prompts: Sequence[Prompt], field: str, settings: Settings, chat: ChatOptions | None = None
    ) -> Query:
        return Query(prompts, field, settings, self.stream, chat, cache_salt=self.cache_salt)

    def _settings(self, flags: Mapping[str, Any], constraint: Json, usual_length: int = UNLIMITED) -> Settings:
        """`constraint` is one that the API spells in its own way. Every API samples unless the temperature is 0."""
        given = self.model_dump(include={"max_tokens", "max_completion_tokens", "max_output_tokens"}, exclude_none=True)
        if len(set(given.values())) > 1:
            raise ApiError(400, f"{' and '.join(given)} differ. Give one of them.", param=next(iter(given)))
        length = min(given.values(), default=flags.get("max_new_tokens", usual_length))
        if self.min_tokens > length:
            raise ApiError(400, f"min_tokens must not exceed max_tokens, which is {length}.", param="min_tokens")
        fields = dict(flags)
        if constraint := self._constraint(constraint):
            fields = {name: fields[name] for name in fields.keys() - {*CONSTRAINTS, "min_new_tokens"}} | constraint
        fields |= self.model_dump(include=_AS_IN_SETTINGS, exclude_unset=True)
        if fields.get("top_k") == -1:
            fields["top_k"] = 0
        least = self.min_tokens if "min_tokens" in self.model_fields_set else fields.get("min_new_tokens", 0)
        fields |= {"max_new_tokens": length, "min_new_tokens": min(least, length)}
        fields["do_sample"] = fields.get("temperature") != 0
        return Settings(**fields)

    def _constraint(self, own: Json) -> Json:
        """As a field of `Settings`."""
        structured = self.structured_outputs
        spellings = {
            "json_schema": (
                self.json_schema,
                self.guided_json,
                structured.json_,
                structured.json_schema,
                {"type": "object"} if structured.json_object else None,
            ),
            "regex": (self.regex, self.guided_regex, structured.regex),
            "choices": (self.guided_choice, structured.choice),
            "grammar": (self.grammar or None, self.ebnf, self.guided_grammar, structured.grammar),
        }
        given = [(name, value) for name, values in spellings.items() for value in values if value is not None]
        given += own.items()
        if len(given) > 1:
            message = "Give only one JSON format, regular expression, list of choices or grammar."
            raise ApiError(400, message, code="invalid_value")
        return dict(given)
