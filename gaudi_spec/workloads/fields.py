"""A record's fields: which make up its prompt, by their names and the layouts of well-known datasets."""

from __future__ import annotations

import base64
import datetime
import difflib
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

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
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_PASSAGES = ("context", "passage", "article", "flores_passage")
# A main field, with the fields that go before and after it. The first that fits is taken.
_COMPANIONS = {
    "instruction": ((), ("input", *_PASSAGES)),  # Alpaca, Dolly
    "input": (("context",), ()),  # LongBench
    "question": (_PASSAGES, ("choices", "options")),  # SQuAD, BoolQ; MMLU, ARC
}
# Choices in fields of their own, each named by a stem and its letter or number: MMMLU, LongBench, MedMCQA, Belebele.
_CHOICE_FIELDS = [
    [stem + str(label) for label in labels]
    for stem in ("", "choice", "choice_", "option", "option_", "op", "mc_answer")
    for labels in (ascii_lowercase, *([range(26), range(1, 27)] if stem else ()))
]


def plain_name(name: str) -> str:
    """A field's name without the differences of case, width and spacing that editors introduce."""
    return re.sub(r"[\s_\-\ufeff]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def joined(names: Iterable[str]) -> str:
    """A `column` for several fields, whose names may hold a +."""
    return "\0".join(names)


def _split(column: str) -> list[str]:
    return column.split("\0" if "\0" in column else "+")


def rank(name: str, column: str | None = None) -> int | None:
    """How surely this is the prompt's name, from 0 down to `UNSURE`; None if it is not."""
    plain = plain_name(name)
    if column is not None:
        return 0 if plain in map(plain_name, [column, *_split(column)]) else None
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


@dataclass(frozen=True)
class FieldLayout:
    main: str
    parts: tuple[str, ...]  # joined by blank lines; `main` is among them
    system: str | None = None
    history: str | None = None  # earlier turns, as pairs of a question and its answer
    choices: tuple[str, ...] = ()  # one field for each

    @property
    def names(self) -> list[str]:
        return [name for name in (self.system, self.history, *self.parts, *self.choices) if name is not None]


def find_layout(names: Sequence[str], column: str | None, where: str) -> FieldLayout:
    """`column` is one field's name, or several joined by +. Then no other field is read."""
    if column is not None:
        return _chosen(names, column, where)
    spelled = {plain_name(name): name for name in names}

    def present(wanted: Sequence[str]) -> list[str]:
        return [spelled[name] for name in wanted if name in spelled]

    best = {plain_name(name) for name in candidates(names)}
    # Alpaca also has "text", which is the whole example with its answer.
    alpaca = "instruction" in best and best <= {"instruction", "input", "text"} and best != {"instruction", "text"}
    main = choose_field(names, "instruction" if alpaca else None, where)
    before, after = _COMPANIONS.get(plain_name(main), ((), ()))
    system, history = (next(iter(present(wanted)), None) for wanted in (_SYSTEM, ("history",)))
    choices = max((present(list(takewhile(spelled.__contains__, row))) for row in _CHOICE_FIELDS), key=len)
    lettered = tuple(choices) if plain_name(main) == "question" and len(choices) > 1 else ()
    return FieldLayout(main, (*present(before), main, *present(after)), system, history, lettered)


def _chosen(names: Sequence[str], column: str, where: str) -> FieldLayout:
    whole = plain_name(column) in map(plain_name, names)
    parts = [choose_field(names, part, where) for part in ([column] if whole else _split(column))]
    system = parts.pop(0) if len(parts) > 1 and plain_name(parts[0]) in _SYSTEM else None
    return FieldLayout(parts[-1], tuple(parts), system)


def may_belong(name: str) -> bool:
    """Whether a field of this name is often part of the prompt, so that leaving it out deserves a warning."""
    others = ("history", "choices", "options", "tools", "functions", "image", "images", "audio", "instances")
    settings = ("max_tokens", "response_format", "generationconfig", "generation_config")
    return plain_name(name) in (*_SYSTEM, *_PASSAGES, *others, *settings, "instruction", "input", *CONVERSATIONS)


def as_text(value: Any) -> str:
    if value is None or value != value:  # NaN is how pandas leaves a cell empty
        return ""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
