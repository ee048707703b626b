"""--compare: what a race of the same prompts, with and without drafts, has shown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gaudi_spec.bench.race import first_difference
from gaudi_spec.bench.timing import Run
from gaudi_spec.decoding.request import Request
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.engine.statistics import ratio
from gaudi_spec.jobs.outcome import Outcome
from gaudi_spec.jobs.report import line

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class DifferingToken:
    sequence: int  # from 0, like `position`
    position: int  # among the new tokens
    token: str
    plain_token: str
    margin: float  # between the target's logits for the two


@dataclass(frozen=True)
class ComparedRuns:
    seconds: float
    plain_seconds: float
    throughput: float
    plain_throughput: float
    speedup: float
    decoding_speedup: float | None  # from the first token on
    identical: bool
    first_difference: DifferingToken | None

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


def compare(engine: BaseEngine, run: Outcome, plain: Outcome, requests: Sequence[Request]) -> ComparedRuns:
    """Times are totals over the iterations. The texts and the requests are those of the first."""
    texts, plain_texts = (Run([one.token_ids for one in outcome.generations()]) for outcome in (run, plain))
    difference = None
    if found := first_difference(texts, plain_texts):
        request, ids = requests[found.sequence], texts.token_ids[found.sequence]
        pair = ids[found.position], plain_texts.token_ids[found.sequence][found.position]
        logits = _next_logits(engine, [*request.prompt_ids, *ids[: found.position]], request.settings)
        token, plain_token = (engine.tokenizer.decode([token]) for token in pair)
        difference = DifferingToken(*found, token, plain_token, abs(float(logits[pair[0]] - logits[pair[1]])))
    speed, plain_speed = run.statistics.tokens_per_second, plain.statistics.tokens_per_second
    return ComparedRuns(
        seconds=run.seconds,
        plain_seconds=plain.seconds,
        throughput=run.throughput,
        plain_throughput=plain.throughput,
        speedup=ratio(run.throughput, plain.throughput),
        decoding_speedup=speed / plain_speed if plain_speed else None,
        identical=texts.token_ids == plain_texts.token_ids,
        first_difference=difference,
    )


def _next_logits(engine: BaseEngine, ids: list[int], settings: Settings) -> Tensor:
    seen = []

    def watch(_: list[int], logits: Tensor) -> Tensor:
        seen.append(logits.clone())
        return logits

    one = Settings(max_new_tokens=1, num_assistant_tokens=0, repetition_penalty=settings.repetition_penalty)
    list(engine.run([engine.prompts.request(ids, one, processor=watch)]))
    return seen[0]
