"""The fields that every API's request for text shares: sampling, constraints and drafting."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, Strict
from pydantic_core import from_json

from gaudi_spec.decoding.settings import MAX_BIAS, MAX_LOGPROBS, Settings
from gaudi_spec.errors import first_line
from gaudi_spec.runners.base import MAX_DRAFTS
from gaudi_spec.web.server.errors import ApiError
from gaudi_spec.web.server.query import Query
from gaudi_spec.web.server.schema import Body, Items, Json, Object

UNLIMITED = 2**31 - 1  # as a length: the context cuts it
_MOST_STOPS, _LONGEST_STOP = 16, 256  # they are matched at every token, on the thread that decodes for everyone
_LONGEST_GBNF = 1 << 14  # the converter is Python, and its time grows with the square of the number of rules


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


class Format(Object):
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


class _StructuredOutputs(Object):
    """vLLM's."""

    unsupported: ClassVar = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: _Grammar | None = None


class Generation(Body):
    harmless: ClassVar = {
        *("user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        *("keep_alive", "cache_prompt", "cache_salt", "priority", "request_id", "guided_decoding_backend"),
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
    }

    stream: bool = False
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

    @abstractmethod
    def query(self, drafting: Settings) -> Query:
        """`drafting` says how the server drafts."""

    def _settings(self, drafting: Settings, output: Format | None, usual_length: int = UNLIMITED) -> Settings:
        given = self.model_dump(include={"max_tokens", "max_completion_tokens", "max_output_tokens"}, exclude_none=True)
        if len(set(given.values())) > 1:
            raise ApiError(400, f"{' and '.join(given)} differ. Give one of them.", param=next(iter(given)))
        length = min(given.values(), default=usual_length)
        if self.min_tokens > length:
            raise ApiError(400, f"min_tokens must not exceed max_tokens, which is {length}.", param="min_tokens")
        drafts = self.num_assistant_tokens
        return replace(
            drafting,
            max_new_tokens=length,
            min_new_tokens=self.min_tokens,
            do_sample=self.temperature > 0,
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            num_assistant_tokens=drafting.num_assistant_tokens if drafts is None else drafts,
            **self._constraint(output),
        )

    def _constraint(self, output: Format | None) -> dict[str, Any]:
        """As a field of `Settings`."""
        structured = self.structured_outputs
        spellings = {
            "json_schema": (
                output and output.json_schema_or_none(),
                self.json_schema,
                self.guided_json,
                structured.json_,
                {"type": "object"} if structured.json_object else None,
            ),
            "regex": (self.guided_regex, structured.regex),
            "choices": (self.guided_choice, structured.choice),
            "grammar": (self.grammar or None, self.guided_grammar, structured.grammar),
        }
        given = [(name, value) for name, values in spellings.items() for value in values if value is not None]
        if len(given) > 1:
            message = "Give only one JSON format, regular expression, list of choices or grammar."
            raise ApiError(400, message, code="invalid_value")
        return dict(given)
