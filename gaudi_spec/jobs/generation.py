"""What is kept of each decoded sequence."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

from gaudi_spec.decoding.request import Completion
from gaudi_spec.workloads.prompt_set import Prompt


@dataclass(frozen=True)
class Effort:
    """What a sequence took. Unlike its text, this differs from run to run. `Completion` explains the fields."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    tokens_past_eos: int = 0
    first_token_seconds: float = 0.0
    decoding_seconds: float = 0.0

    @classmethod
    def of(cls, completion: Completion) -> Effort:
        return cls(**{item.name: getattr(completion, item.name) for item in fields(cls)})


@dataclass(frozen=True)
class Generation:
    index: int  # the prompt's place in the input, from 0
    sample: int
    prompt: Prompt
    text: str = ""  # the new text
    output: str = ""  # the prompt as the model read it, then the new text
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # None if it was interrupted
    error: str | None = None  # why the prompt could not be decoded
    statistics: Effort = Effort()

    @classmethod
    def of(cls, index: int, sample: int, prompt: Prompt, as_read: str, completion: Completion) -> Generation:
        return cls(
            index,
            sample,
            prompt,
            text=completion.text,
            output=as_read + completion.text,
            token_ids=completion.token_ids,
            finish_reason=completion.finish_reason,
            statistics=Effort.of(completion),
        )
