"""The prompts to measure on, each with a category."""

from collections import Counter
from dataclasses import dataclass

from gaudi_spec.errors import require
from gaudi_spec.workloads import Prompt, open_rows
from gaudi_spec.workloads.fields import plain_name
from gaudi_spec.workloads.text_file import display_name

MAX_CASES = 10_000


@dataclass(frozen=True)
class Case:
    category: str
    prompt: Prompt


BUILT_IN = (
    Case("code", "Write a Python function that returns the n most common words of a text, with a docstring."),
    Case(
        "editing",
        "Correct the spelling and repeat the text: The libary opens at nine on weekdays and at ten on Saterdays. "
        "Books may be borowed for three weeks, and renewed twice unless another reader has reserved them. "
        "Childern under twelve must come with an adult.",
    ),
    Case("math", "A tank holds 240 litres. One tap fills it in 20 minutes, another in 30. How long do both take?"),
    Case("question", "Why is the sea salty while most lakes are not?"),
    Case("translation", "Translate into French: The train was late, so we walked along the river to the old market."),
    Case("writing", "Write the opening of a story about a lighthouse keeper who receives an unexpected parcel."),
)


def read_cases(
    path: str | None, column: str | None, per_category: int | None, encoding: str | None = None
) -> list[Case]:
    """The first `per_category` prompts of each category, in the file's order. No file means the built-in set."""
    if path is None:
        require(
            not (column or per_category or encoding),
            "--column_name, --per_category and --prompt_encoding are for a --prompt_file. Give the file.",
        )
        return list(BUILT_IN)
    cases: list[Case] = []
    counts: Counter[str] = Counter()
    with open_rows(path, column, encoding) as rows:
        for prompt, record in rows:
            items = record.items() if isinstance(record, dict) else ()
            labels = (str(value).strip() for name, value in items if plain_name(name) == "category" and value)
            category = next(labels, "prompts").lower()
            counts[category] += 1
            if per_category is None or counts[category] <= per_category:
                cases.append(Case(category, prompt))
            require(len(cases) <= MAX_CASES, f"A benchmark takes at most {MAX_CASES:,} prompts. Use --per_category.")
    require(cases, f"There are no prompts in {display_name(path)}.")
    return cases
