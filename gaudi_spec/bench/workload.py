"""What is measured on: prompts, each with a category, and long texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gaudi_spec.errors import require
from gaudi_spec.workloads.fields import plain_name
from gaudi_spec.workloads.prompt_file import open_rows
from gaudi_spec.workloads.prompt_set import Prompt
from gaudi_spec.workloads.text_file import decoded, display_name, open_bytes

MAX_CASES = 10_000
_MOST_CHARACTERS = 32  # that a token takes on average, in any text that is worth measuring on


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


def read_text(path: str | None, encoding: str | None, tokens: int) -> str:
    """The start of a file, enough for this many tokens. No file means the help texts that come with Python."""
    if path is None:
        require(not encoding, "--prompt_encoding is for a --text_file. Give the file.")
        from pydoc_data.topics import topics

        return "\n\n".join(topics.values())[: _MOST_CHARACTERS * tokens]
    with open_bytes(path) as data:
        return decoded(data, display_name(path), encoding).read(_MOST_CHARACTERS * tokens)


def long_cases(text: str, tokenizer: Any, lengths: Sequence[int]) -> list[Case]:
    """Each asks for a summary of that many of the text's first tokens."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    require(
        len(ids) >= max(lengths),
        f"The text has only {len(ids):,} tokens. Give a longer --text_file, or lower --lengths.",
    )
    return [
        Case(f"{length:,} tokens", f"{tokenizer.decode(ids[:length])}\n\nSummarize the text above in detail.")
        for length in lengths
    ]
