"""From timed runs to figures, by contender and category."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gaudi_spec.bench.race import Result

ALL = "all"


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float  # new tokens over decoding time, from the first token on
    speedup: float  # over the baseline on the same prompts
    speedup_low: float  # the 10th percentile over single runs,
    speedup_high: float  # and the 90th
    acceptance: float | None
    tokens_per_round: float | None
    first_token_seconds: float
    joules_per_token: float | None
    identical: int  # answers equal to the baseline's, token for token
    answers: int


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
    speed, baseline_speed = (
        _ratio(sum(run.tokens for run in group), sum(run.decoding_seconds for run in group)) or 0.0
        for group in (runs, baselines)
    )
    pairs = list(zip(runs, baselines, strict=True))
    speedups = [
        run.tokens / run.decoding_seconds / (base.tokens / base.decoding_seconds)
        for run, base in pairs
        if run.tokens and base.tokens
    ]
    low, high = np.percentile(speedups or [0.0], [10, 90]).tolist()
    same = [ours == theirs for run, base in pairs for ours, theirs in zip(run.token_ids, base.token_ids, strict=True)]
    joules = [run.joules for run in runs if run.joules is not None]
    produced = sum(len(ids) for run in runs for ids in run.token_ids)
    return Figures(
        tokens_per_second=speed,
        speedup=_ratio(speed, baseline_speed) or 0.0,
        speedup_low=low,
        speedup_high=high,
        acceptance=_ratio(sum(run.accepted for run in runs), sum(run.drafted for run in runs)),
        tokens_per_round=_ratio(sum(run.tokens for run in runs), sum(run.rounds for run in runs)),
        first_token_seconds=sum(run.first_token_seconds for run in runs) / len(runs),
        joules_per_token=sum(joules) / produced if len(joules) == len(runs) else None,
        identical=sum(same),
        answers=len(same),
    )


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None
