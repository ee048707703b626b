"""What is kept of each decoded sequence."""

from __future__ import annotations

from dataclasses import dataclass, field

from gaudi_spec.decoding.request import Completion
from gaudi_spec.engine.statistics import Statistics
from gaudi_spec.workloads.prompt_set import Prompt


@dataclass(frozen=True)
class Generation:
    index: int  # the prompt's place in the input, from 0
    sample: int
    prompt: Prompt
    text: str = ""  # the new text
    output: str = ""  # the prompt as the model read it, then the new text
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # None if it was interrupted
    error: str | None = None  # why the prompt could not be decoded, or not to its end
    statistics: Statistics = field(default_factory=Statistics)  # unlike the text, these differ from run to run
    reasoning: str = ""  # of a chat under a constraint; otherwise it is part of the text

    @classmethod
    def of(cls, index: int, sample: int, prompt: Prompt, as_read: str, completion: Completion) -> Generation:
        statistics = Statistics()
        statistics.add(completion)
        return cls(
            index,
            sample,
            prompt,
            text=completion.text,
            output=as_read + completion.text,
            token_ids=completion.token_ids,
            finish_reason=completion.finish_reason,
            error=completion.error,
            statistics=statistics,
            reasoning=completion.reasoning,
        )
