"""Which format a model uses, judged by what its template writes, so that fine-tunes and new sizes are known too."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from gaudi_spec.chat.formats import harmony
from gaudi_spec.chat.formats.base import Layout
from gaudi_spec.chat.formats.declared import Declared
from gaudi_spec.chat.formats.gemma_calls import GemmaCalls
from gaudi_spec.chat.formats.json_calls import JsonCalls, ListedCalls, LlamaCalls
from gaudi_spec.chat.formats.tagged import CallFormat, Tagged, Thinking
from gaudi_spec.chat.formats.xml_calls import XmlCalls

FAMILIES = "Qwen, Hermes, Llama 3, Gemma 4, gpt-oss and SmolLM2"

_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("<|channel>", "<channel|>", "thought"),
    Thinking("[THINK]", "[/THINK]"),
)
# The first whose signs are all in a sample chat with a tool and a call.
_CALLS: tuple[tuple[tuple[str, ...], CallFormat], ...] = (
    (("<|tool_call>call:",), GemmaCalls()),
    (("<tool_call>", "<function=", "<parameter="), XmlCalls()),
    (("<tool_call>[", '"arguments"'), ListedCalls()),
    (("<tool_call>", '"arguments"'), JsonCalls()),
    (("<|start_header_id|>", '{"name"', '"parameters"'), LlamaCalls()),
)


def detect(tokenizer: Any, template: str, added_tokens: Collection[str], sample: str) -> Layout:
    if harmony.CHANNEL in added_tokens and harmony.MESSAGE in added_tokens:
        return harmony.Harmony()
    thinking = next((one for one in _THINKING if one.closing in added_tokens or one.opening in template), None)
    tagged = Tagged(thinking, next((calls for signs, calls in _CALLS if all(sign in sample for sign in signs)), None))
    declared = getattr(tokenizer, "response_template", None) or {}
    if not tagged.has_calls and "tool_calls" in declared.get("fields", ()):
        return Declared(tagged, tokenizer, added_tokens)
    return tagged
