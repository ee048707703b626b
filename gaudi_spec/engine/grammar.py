"""Compiles a request's schema, regular expression, choices or grammar, and refuses those that cannot be kept."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from gaudi_spec.chat.lark import JSON_OPTIONS, quoted
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.trial import danger
from gaudi_spec.errors import InputError, first_line, require

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_CHARACTERS = 1 << 18


def compile_constraint(
    settings: Settings, tokenizer: Any, vocab_size: int | None, name: str | None = None
) -> LLMatcher | None:
    """A matcher at the start of the answer, if the settings ask for one. They must name the end-of-text tokens.

    `name` is what messages call the constraint, if it was made from something else that the caller gave.
    """
    if settings.constraint is None:
        return None
    name = name or settings.constraint
    require(getattr(tokenizer, "is_fast", False), f"{name} needs the model's tokenizer, with its tokenizer.json.")
    require(settings.eos_token_ids, f"{name} needs an end-of-text token to end the answer with. Set eos_token_ids.")
    grammar = _grammar(settings)
    require(
        len(grammar) <= MAX_CHARACTERS,
        f"{name} has {len(grammar):,} characters, and the limit is {MAX_CHARACTERS:,}. Make it smaller.",
    )
    try:
        vocabulary = _vocabulary(tokenizer, max(vocab_size or 0, len(tokenizer)), tuple(settings.eos_token_ids or ()))
    except ValueError as error:
        raise InputError(f"This model's tokenizer cannot be constrained: {first_line(error)} Drop {name}.") from None
    matcher, problem = _compile(vocabulary, grammar)
    require(not problem, f"{name} cannot be used: {problem}. Mend or simplify it.")
    return matcher


def _grammar(settings: Settings) -> str:
    from llguidance import LLMatcher

    try:
        if settings.json_schema is not None:
            # A schema's own x-guidance could switch on `lenient`, which passes over what it cannot enforce.
            schema = json.dumps(settings.json_schema, allow_nan=False)
            return LLMatcher.grammar_from_json_schema(schema, JSON_OPTIONS, {"lenient": False})  # type: ignore[arg-type]
        if settings.regex is not None:
            return LLMatcher.grammar_from_regex(settings.regex)
        choices = " | ".join(map(quoted, settings.choices))
        return LLMatcher.grammar_from_lark(settings.grammar or f"start: CHOICE\nCHOICE: {choices}")
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{settings.constraint} cannot be read: {first_line(error)} Mend it.") from None


@lru_cache(maxsize=4)  # it takes a second or so
def _vocabulary(tokenizer: Any, size: int, end_tokens: tuple[int, ...]) -> LLTokenizer:
    from llguidance.hf import from_tokenizer

    return from_tokenizer(tokenizer, size, list(end_tokens))


@lru_cache(maxsize=16)
def _compile(vocabulary: LLTokenizer, grammar: str) -> tuple[LLMatcher | None, str]:
    """Rows only copy the matcher, so requests share it."""
    from llguidance import LLMatcher, LLParserLimits

    if problem := danger(grammar):
        return None, problem
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # a grammar that no text meets fails only here
    return matcher, " ".join(matcher.get_error().split())[:300].rstrip(".")
