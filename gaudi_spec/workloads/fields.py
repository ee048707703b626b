"""Which field of a record holds the prompt, and what it may hold."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from gaudi_spec.engine.prompts import join_parts
from gaudi_spec.errors import InputError, require
from gaudi_spec.workloads.prompt_set import Prompt

# Names that mean the prompt, surest first. Two names of one rank in a file are ambiguous.
_RANKS = (
    {"prompt", "prompts"},
    {"messages", "conversation", "turns"},
    {"question", "questions", "instruction", "input", "inputs", "query", "text", "content", "prompt_text"},
)
UNSURE = len(_RANKS) - 1


def plain_name(name: str) -> str:
    """A field's name without the differences of case, width and spacing that editors introduce."""
    return re.sub(r"[\s_\-\ufeff]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def rank(name: str, column: str | None = None) -> int | None:
    """How surely this is the prompt's name, from 0 down to `UNSURE`; None if it is not."""
    plain = plain_name(name)
    if column is not None:
        return 0 if plain == plain_name(column) else None
    return next((rank for rank, names in enumerate(_RANKS) if plain in names), None)


def candidates(names: Iterable[str], column: str | None = None) -> list[str]:
    """The names with the best claim to be the prompt's."""
    names = list(names)
    if column in names:
        return [name for name in names if name == column]
    ranked = [(found, name) for name in names if (found := rank(name, column)) is not None]
    best = min(ranked, default=(None,))[0]
    return [name for found, name in ranked if found == best]


def choose_field(names: Iterable[str], column: str | None, where: str) -> str:
    names = list(names)
    best = candidates(names, column)
    if len(best) == 1:
        return best[0]
    require(len(set(best)) != 1, f"{where} has several fields called {listing(best[:1])}. Rename all but one.")
    require(not best, f"{where} has {listing(best)}, and any could be the prompt. Choose one with --column_name.")
    missing = "no field with an obvious name such as 'prompt'" if column is None else f"no field {column!r}"
    raise InputError(f"{where} has {missing}. It has {listing(names)}; choose one with --column_name.")


def listing(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "nothing"


def is_conversation(value: Any) -> bool:
    """Whether this is meant as chat messages, well formed or not."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return {"role", "content"} <= set(map(plain_name, value[0]))


def to_prompt(value: Any, where: str, field: str = "") -> Prompt:
    """A missing value becomes an empty prompt: it keeps its place, and the run records it as an error."""
    if value is None or isinstance(value, str):
        return value or ""
    if is_conversation(value):
        return [_message(message, where) for message in value]
    if plain_name(field) == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        return value[0]  # MT-Bench's layout: the later turns follow on from answers
    raise InputError(
        f"{where}: a prompt is a text, or a list of messages with a role and a content, "
        f"not {json.dumps(value, default=str)[:60]}. Mend it, or choose another field with --column_name."
    )


def _message(message: Any, where: str) -> dict[str, Any]:
    fields = {plain_name(key): value for key, value in message.items()} if isinstance(message, dict) else {}
    content = join_parts(fields.get("content"))
    require(
        isinstance(fields.get("role"), str) and isinstance(content, str),
        f"{where}: each message needs a role and a content, both as text.",
    )
    return fields | {"role": plain_name(fields["role"]), "content": content}
