"""Compiles a request's schema, regular expression, choices or grammar, and refuses those that cannot be kept."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from gaudi_spec.chat.lark import JSON_OPTIONS, quoted
from gaudi_spec.decoding.constraint import SharedMatcher
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.trial import danger
from gaudi_spec.engine.vocabulary import vocabulary_of
from gaudi_spec.errors import InputError, first_line, require
from gaudi_spec.host.memory import give_back_memory
from gaudi_spec.host.worker import outwait_abandoned

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_CHARACTERS = 1 << 18
# Requests share a grammar, but none is kept for later: its tables may have grown to 100 MB, or to llguidance's limit.
_in_use: WeakValueDictionary[tuple[LLTokenizer, str], SharedMatcher] = WeakValueDictionary()


def compile_constraint(
    settings: Settings, tokenizer: Any, vocab_size: int | None, name: str | None = None
) -> SharedMatcher | None:
    """None if the settings ask for no constraint. They must name the end-of-text tokens.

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
        vocabulary = vocabulary_of(tokenizer, vocab_size, tuple(settings.eos_token_ids or ()))
    except ValueError as error:
        raise InputError(f"This model's tokenizer cannot be constrained: {first_line(error)} Drop {name}.") from None
    if isinstance(compiled := _compile(vocabulary, grammar), str):
        raise InputError(f"{name} cannot be used: {compiled}. Mend or simplify it.")
    return compiled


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


def _compile(vocabulary: LLTokenizer, text: str) -> SharedMatcher | str:
    """The grammar, or why it cannot be used."""
    from llguidance import LLMatcher, LLParserLimits

    if (grammar := _in_use.get((vocabulary, text))) and not grammar.failed:
        return grammar
    outwait_abandoned()
    if problem := _danger(text):
        return problem
    limits = LLParserLimits(verbose_errors=False)
    grammar = SharedMatcher(lambda: LLMatcher(vocabulary, text, log_level=0, limits=limits))
    problem = " ".join(grammar.error.split())[:300].rstrip(".")
    if problem or grammar.is_slow():
        del grammar
        give_back_memory()
        return problem or "its masks take too long to compute"
    _in_use[vocabulary, text] = grammar
    return grammar


@lru_cache(maxsize=64)
def _danger(text: str) -> str | None:
    return danger(text)
