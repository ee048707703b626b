"""All that a run reports: a record of each sequence, and the totals."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from gaudi_spec.decoding.request import Completion
from gaudi_spec.engine.statistics import Statistics, ratio
from gaudi_spec.workloads.prompt_set import Prompt

# An answer is cut by --max_new_tokens, by its line's own limit or by a full context. A cut one may be an error too.
Ending = Literal["answer", "limit", "own limit", "context", "error"]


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


@dataclass
class Outcome:
    generations: Callable[[], Iterable[Generation]] = tuple  # in input order; may read them from disk at each call
    statistics: Statistics = field(default_factory=Statistics)
    seconds: float = 0.0  # on the wall, tokenization included
    joules: float | None = None
    warmup_seconds: float = 0.0
    endings: Counter[Ending] = field(default_factory=Counter)  # of the answers that are kept
    advice: str | None = None
    interrupted: bool = False
    comparison_lines: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # further keys of results.json

    @property
    def cut(self) -> int:
        return self.endings["limit"] + self.endings["own limit"] + self.endings["context"]

    @property
    def throughput(self) -> float:
        return ratio(self.statistics.tokens, self.seconds)

    @property
    def first_token_latency(self) -> float:
        return ratio(self.statistics.first_token_seconds, self.statistics.requests)

    @property
    def rest_token_latency(self) -> float:
        return ratio(1, self.statistics.tokens_per_second)

    @property
    def e2e_latency(self) -> float:
        return self.first_token_latency + ratio(self.statistics.decoding_seconds, self.statistics.requests)
