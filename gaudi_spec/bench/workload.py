"""The prompts to measure on, each with a category."""

from collections import Counter
from dataclasses import dataclass

from gaudi_spec.errors import require
from gaudi_spec.workloads import Prompt, read_records
from gaudi_spec.workloads.fields import choose_field, plain_name, to_prompt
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


def read_cases(path: str | None, column: str | None, per_category: int | None) -> list[Case]:
    """The first `per_category` prompts of each category, in the file's order. No file means the built-in set."""
    if path is None:
        require(
            not (column or per_category), "--column_name and --per_category pick from --prompt_file. Give the file."
        )
        return list(BUILT_IN)
    cases: list[Case] = []
    counts: Counter[str] = Counter()
    for number, record in enumerate(read_records(path, column), 1):
        where = f"{display_name(path)}, row {number}"
        labels = (str(value).strip() for name, value in record.items() if plain_name(name) == "category" and value)
        category = next(labels, "prompts").lower()
        counts[category] += 1
        if per_category is None or counts[category] <= per_category:
            field = choose_field(record, column, f"{where},")
            cases.append(Case(category, to_prompt(record[field], where, field)))
            require(len(cases) <= MAX_CASES, f"A benchmark takes at most {MAX_CASES:,} prompts. Use --per_category.")
    require(cases, f"There are no prompts in {display_name(path)}.")
    return cases
