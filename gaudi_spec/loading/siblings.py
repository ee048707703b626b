"""The assistants that `--assistant_model auto` knows: for a published family, its smallest member that drafts well."""

import re
from pathlib import PurePath

# A pattern for the target's name, and its assistant, which takes the pattern's groups. Targets that are less than
# about six times their sibling's size are left out, since it would cost more than it saves.
_SIBLINGS = (
    (r"SmolLM2-1\.7B(-Instruct)?", r"HuggingFaceTB/SmolLM2-135M\1"),
    (r"Qwen2\.5-(Coder-)?(?:3|7|14|32|72)B(-Instruct)?", r"Qwen/Qwen2.5-\g<1>0.5B\2"),
    (r"Qwen3-(?:4|8|14|32|235)B", "Qwen/Qwen3-0.6B"),
    (r"Qwen3\.5-(?:9|27|122|397)B", "Qwen/Qwen3.5-0.8B"),
    (r"Llama-3(?:\.[13])?-(?:8|70|405)B(-Instruct)?", r"meta-llama/Llama-3.2-1B\1"),
    (r"gemma-3-4b-it", "google/gemma-3-270m-it"),
    (r"gemma-3-(?:12|27)b-(it|pt)", r"google/gemma-3-1b-\1"),
    (r"opt-(?:1\.3|2\.7|6\.7|13|30|66)b", "facebook/opt-125m"),
    (r"gpt2-(?:large|xl)", "distilbert/distilgpt2"),
)


def find_sibling(target: str) -> str | None:
    """By the last part of a Hub name or a folder, so that copies and most fine-tunes are known too."""
    for pattern, sibling in _SIBLINGS:
        if match := re.search(rf"\b{pattern}\b", PurePath(target).name):
            return match.expand(sibling)
    return None
