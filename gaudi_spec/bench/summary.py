"""From timed runs to figures, by contender and category."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gaudi_spec.bench.timing import Run, total
from gaudi_spec.engine.statistics import ratio

ALL = "all"


@dataclass(frozen=True)
class Result:
    """The race on one batch."""

    category: str
    runs: dict[str, Run]  # by contender; the first is the baseline


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float  # from when every prompt of the batch has its first token
    speedup: float  # over the baseline on the same prompts
    speedup_low: float  # the 10th percentile over single runs,
    speedup_high: float  # and the 90th
    acceptance: float | None
    tokens_per_round: float | None
    first_token_seconds: float
    joules_per_token: float | None
    identical: int  # answers equal to the baseline's, token for token
    answers: int
    seconds: float  # the whole time, prefill included,
    time_ratio: float  # and that over the baseline's; the table shows its inverse
    accepted_per_round: dict[str, float]  # by the kind of drafter, the most first


def summarize(results: Sequence[Result]) -> dict[str, dict[str, Figures]]:
    """The fastest contender comes first. Each has its categories, and then `ALL`."""
    categories = dict.fromkeys(result.category for result in results if result.category != ALL)
    groups = {name: [result for result in results if result.category == name] for name in categories}
    groups = (groups if len(groups) > 1 else {}) | {ALL: list(results)}
    summary = {name: {label: _figures(name, group) for label, group in groups.items()} for name in results[0].runs}
    return dict(sorted(summary.items(), key=lambda entry: -entry[1][ALL].tokens_per_second))


def _figures(name: str, results: Sequence[Result]) -> Figures:
    runs = [result.runs[name] for result in results]
    baselines = [next(iter(result.runs.values())) for result in results]
    whole, baseline = total(runs), total(baselines)
    speedups = [
        run.decoding_speed / base.decoding_speed
        for run, base in zip(runs, baselines, strict=True)
        if run.decoding_speed and base.decoding_speed
    ]
    low, high = np.percentile(speedups or [0.0], [10, 90]).tolist()
    same = [ours == theirs for ours, theirs in zip(whole.token_ids, baseline.token_ids, strict=True)]
    counts = whole.statistics
    return Figures(
        tokens_per_second=whole.decoding_speed,
        speedup=ratio(whole.decoding_speed, baseline.decoding_speed),
        speedup_low=low,
        speedup_high=high,
        acceptance=counts.acceptance if counts.drafted else None,
        tokens_per_round=counts.tokens_per_round if counts.rounds else None,
        first_token_seconds=whole.prefill_seconds / len(runs),
        joules_per_token=None if whole.joules is None else whole.joules / counts.tokens,
        identical=sum(same),
        answers=len(same),
        seconds=whole.seconds,
        time_ratio=ratio(whole.seconds, baseline.seconds),
        accepted_per_round={
            origin: ratio(count, counts.rounds) for origin, count in whole.origins.most_common() if origin != "target"
        },
    )
