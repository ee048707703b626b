"""The assistants that `--assistant_model auto` knows: published drafters, and small siblings that draft well."""

import re
from collections.abc import Iterable
from pathlib import PurePath

# A drafter fits only the weights that it was trained for, so its pattern takes the target's whole name.
_DRAFTERS = (
    (r"Qwen3-([48])B", r"z-lab/Qwen3-\1B-DFlash-b16"),
    (r"(Qwen3\.5-(?:4B|9B|27B|35B-A3B|122B-A10B)|Qwen3\.6-(?:27B|35B-A3B)|Qwen3-Coder-Next)", r"z-lab/\1-DFlash"),
    (r"(Qwen3-Coder-30B-A3B)-Instruct", r"z-lab/\1-DFlash"),
    (r"(gpt-oss-(?:20|120)b)", r"z-lab/\1-DFlash"),
    (r"(?:Meta-)?Llama-3\.1-8B-Instruct", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
    (r"(gemma-4-(?:E2B|E4B|12B|26B-A4B|31B)-it)", r"google/\1-assistant"),
)
_PUBLISHERS = ("qwen", "openai", "meta-llama", "google", "unsloth")  # the last has copies

# PARD serves a family's chat models, fine-tunes too. PARD-2 is left to be named: it was trained on short texts, and
# cannot read an excerpt of a long one.
_PARD = (
    (r"Llama-3(?:\.[13])?-(?:8|70|405)B-Instruct", "amd/PARD-Llama-3.2-1B"),
    (r"Llama-4-(?:Scout|Maverick)-17B-\d+E-Instruct", "amd/PARD-Llama-4-1B"),
    (r"Qwen2\.5-(?:7|14|32|72)B-Instruct", "amd/PARD-Qwen2.5-0.5B"),
    (r"Qwen3-(?:4|8|14|32|235)B(?!-Base)", "amd/PARD-Qwen3-0.6B"),
    (r"DeepSeek-R1-Distill-Qwen-(?:14|32)B", "amd/PARD-DeepSeek-R1-Distill-Qwen-1.5B"),
)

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


def find_drafter(target: str, from_hub: bool = False) -> str | None:
    """On the Hub, a model of the same name from another owner is usually a fine-tune."""
    if from_hub and target.partition("/")[0].lower() not in _PUBLISHERS:
        return None
    matches = ((re.fullmatch(pattern, PurePath(target).name), drafter) for pattern, drafter in _DRAFTERS)
    return next((match.expand(drafter) for match, drafter in matches if match), None)


def find_pard(target: str) -> str | None:
    return _search(_PARD, target)


def find_sibling(target: str) -> str | None:
    return _search(_SIBLINGS, target)


def _search(table: Iterable[tuple[str, str]], target: str) -> str | None:
    """By the last part of a Hub name or a folder, so that copies and most fine-tunes are known too."""
    matches = ((re.search(rf"\b{pattern}\b", PurePath(target).name), found) for pattern, found in table)
    return next((match.expand(found) for match, found in matches if match), None)
