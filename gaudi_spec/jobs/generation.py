"""What is kept of each decoded sequence."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from gaudi_spec.decoding.request import Completion
from gaudi_spec.engine.statistics import Statistics
from gaudi_spec.workloads.prompt_set import Prompt


@dataclass(frozen=True)
class Generation:
    index: int  # the row's place in the input, from 0
    sample: int
    prompt: Prompt
    text: str = ""  # the answer; of a chat, without its reasoning and calls
    output: str = ""  # the prompt as the model read it, then all that the model wrote
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # None if it was interrupted, or never began
    error: str | None = None  # why the prompt could not be decoded, or its answer cannot be used
    statistics: Statistics = field(default_factory=Statistics)  # unlike the text, these differ from run to run
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # the row's own
    result: dict[str, Any] | None = None  # for a provider's result file; the row's first sample has it


def written(completion: Completion) -> str:
    """All that the model has written so far: its reasoning, its answer and its calls."""
    calls = (json.dumps({"name": one.name, "arguments": one.arguments}) for one in completion.tool_calls)
    return "\n\n".join(filter(None, (completion.reasoning, completion.text, *calls)))
