"""--compare: the same prompts with and without drafts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gaudi_spec.decoding.request import Completion
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.jobs.report import line
from gaudi_spec.jobs.totals import Totals

if TYPE_CHECKING:
    from torch import Tensor

    from gaudi_spec.engine.engine import Engine


@dataclass(frozen=True)
class Difference:
    sequence: int  # from 0, like `position`
    position: int  # among the new tokens
    token: str
    plain_token: str
    margin: float  # between the target's logits for the two


@dataclass(frozen=True)
class Comparison:
    seconds: float
    plain_seconds: float
    throughput: float
    plain_throughput: float
    speedup: float  # of the throughputs, since texts that differ may differ in length
    decoding_speedup: float | None  # from the first token on
    identical: bool
    first_difference: Difference | None

    def lines(self, samples: int, sampled_apart: bool) -> Iterator[str]:
        """`sampled_apart` says that the two runs draw their random numbers differently."""
        yield line("With drafts", f"{self.seconds:.3f} seconds, {self.throughput:.1f} tokens/second")
        yield line("Without drafts", f"{self.plain_seconds:.3f} seconds, {self.plain_throughput:.1f} tokens/second")
        rest = f" ({self.decoding_speedup:.2f}x from the first token on)" if self.decoding_speedup else ""
        yield line("Speed-up", f"{self.speedup:.2f}x{rest}")
        verdict = "no, as expected: the two runs sample one distribution in different ways" if sampled_apart else "no"
        yield line("Identical", "yes" if self.identical else verdict)
        if found := self.first_difference:
            index, sample = divmod(found.sequence, samples)
            place = f"new token {found.position + 1} of output {index + 1}.{sample + 1}"
            yield line("First difference", f"{place}: {found.token!r} with drafts, {found.plain_token!r} without")
            yield line("Margin between their logits", f"{found.margin:.6f}")


def without_drafts(settings: Settings) -> Settings:
    return replace(settings, num_assistant_tokens=0, prompt_lookup=False)


def compare(
    engine: Engine, totals: Totals, plain_totals: Totals, answers: Sequence[Completion], plain: Sequence[Completion]
) -> Comparison:
    rest = totals.rest_token_latency
    return Comparison(
        seconds=totals.seconds,
        plain_seconds=plain_totals.seconds,
        throughput=totals.throughput,
        plain_throughput=plain_totals.throughput,
        speedup=totals.throughput / plain_totals.throughput,
        decoding_speedup=plain_totals.rest_token_latency / rest if rest else None,
        identical=[answer.token_ids for answer in answers] == [answer.token_ids for answer in plain],
        first_difference=_first_difference(engine, answers, plain),
    )


def _first_difference(engine: Engine, answers: Sequence[Completion], plain: Sequence[Completion]) -> Difference | None:
    for sequence, (answer, other) in enumerate(zip(answers, plain, strict=True)):
        for position, pair in enumerate(zip(answer.token_ids, other.token_ids, strict=False)):
            if pair[0] != pair[1]:
                context = [*answer.request.prompt_ids, *answer.token_ids[:position]]
                logits = _next_logits(engine, context, answer.request.settings)
                token, plain_token = (engine.prompts.tokenizer.decode([token]) for token in pair)
                return Difference(sequence, position, token, plain_token, abs(float(logits[pair[0]] - logits[pair[1]])))
    return None


def _next_logits(engine: Engine, ids: list[int], settings: Settings) -> Tensor:
    seen = []

    def watch(_: list[int], logits: Tensor) -> Tensor:
        seen.append(logits.clone())
        return logits

    one = Settings(max_new_tokens=1, num_assistant_tokens=0, repetition_penalty=settings.repetition_penalty)
    list(engine.run([engine.prompts.request(ids, one, processor=watch)]))
    return seen[0]
