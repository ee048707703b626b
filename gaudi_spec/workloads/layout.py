"""Which fields of a record make up its prompt: the layouts of the well-known datasets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase

from gaudi_spec.workloads import fields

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
    spelled = {fields.plain_name(name): name for name in names}

    def present(wanted: Sequence[str]) -> list[str]:
        return [spelled[name] for name in wanted if name in spelled]

    best = {fields.plain_name(name) for name in fields.candidates(names)}
    # Alpaca also has "text", which is the whole example with its answer.
    alpaca = "instruction" in best and best <= {"instruction", "input", "text"} and best != {"instruction", "text"}
    main = fields.choose_field(names, "instruction" if alpaca else None, where)
    before, after = _COMPANIONS.get(fields.plain_name(main), ((), ()))
    system, history = (next(iter(present(wanted)), None) for wanted in (_SYSTEM, ("history",)))
    choices = max((present(list(takewhile(spelled.__contains__, row))) for row in _CHOICE_FIELDS), key=len)
    lettered = tuple(choices) if fields.plain_name(main) == "question" and len(choices) > 1 else ()
    return FieldLayout(main, (*present(before), main, *present(after)), system, history, lettered)


def _chosen(names: Sequence[str], column: str, where: str) -> FieldLayout:
    whole = fields.plain_name(column) in map(fields.plain_name, names)
    parts = [fields.choose_field(names, part, where) for part in ([column] if whole else fields.parts(column))]
    system = parts.pop(0) if len(parts) > 1 and fields.plain_name(parts[0]) in _SYSTEM else None
    return FieldLayout(parts[-1], tuple(parts), system)


def may_belong(name: str) -> bool:
    """Whether a field of this name is often part of the prompt, so that leaving it out deserves a warning."""
    others: tuple[str, ...] = (
        "history",
        "choices",
        "options",
        "tools",
        "functions",
        "image",
        "images",
        "audio",
        "instances",
    )
    others += ("max_tokens", "response_format", "generationconfig", "generation_config")
    return fields.plain_name(name) in (*_SYSTEM, *_PASSAGES, *others, "instruction", "input", *fields.CONVERSATIONS)
