"""Which field of a record holds the prompt, going by its name."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable

from gaudi_spec.errors import InputError, require

# Names that mean the prompt, surest first. Two names of one rank in a file are ambiguous.
CONVERSATIONS = {"messages", "conversation", "conversations", "turns", "contents"}
_RANKS = (
    {"prompt", "prompts"},
    CONVERSATIONS,
    {"question", "questions", "instruction", "input", "inputs", "query", "text", "content", "prompt_text", "problem"},
)
UNSURE = len(_RANKS) - 1
_CHOOSE = "Choose one with --column_name, or join several, as in --column_name first+second."


def plain_name(name: str) -> str:
    """A field's name without the differences of case, width and spacing that editors introduce."""
    return re.sub(r"[\s_\-\ufeff]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def joined(names: Iterable[str]) -> str:
    """A `column` for several fields, whose names may hold a +."""
    return "\0".join(names)


def parts(column: str) -> list[str]:
    return column.split("\0" if "\0" in column else "+")


def rank(name: str, column: str | None = None) -> int | None:
    """How surely this is the prompt's name, from 0 down to `UNSURE`; None if it is not."""
    plain = plain_name(name)
    if column is not None:
        return 0 if plain in map(plain_name, [column, *parts(column)]) else None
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
    require(not best, f"{where} has {listing(best)}, and any could be the prompt. {_CHOOSE}")
    if column is None:
        raise InputError(
            f"{where} has no field with an obvious name such as 'prompt'. It has {listing(names)}; choose one with "
            "--column_name, or several with --prompt_template."
        )
    close = difflib.get_close_matches(column, names, n=1)
    raise InputError(
        f"{where} has no field {column!r}{f', but {close[0]!r}' if close else ''}. It has {listing(names)}; "
        "mend the name in --column_name or --prompt_template."
    )


def listing(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "nothing"
