"""A run: rows in, records out. --prompt is repeated for its timing; a file is one pass that can be resumed."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from copy import copy
from dataclasses import asdict
from itertools import islice
from typing import cast

from gaudi_spec.decoding.request import Request, Token
from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.engine.engine import Engine
from gaudi_spec.gaudi.statistics import EnergyMeter, synchronize
from gaudi_spec.host.profiler import Profiler
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.jobs.compare import compare, without_drafts
from gaudi_spec.jobs.inputs import JobInputs
from gaudi_spec.jobs.job import Job
from gaudi_spec.jobs.journal import Journal
from gaudi_spec.jobs.one_pass import OnePass
from gaudi_spec.jobs.outcome import Outcome
from gaudi_spec.jobs.survey import check_repeats, survey
from gaudi_spec.jobs.transcript import Transcript
from gaudi_spec.mixin.attach import from_engine

logger = logging.getLogger(__name__)


class _Side:
    """One way of decoding the rows. A comparison has two."""

    def __init__(self, engine: BaseEngine, inputs: JobInputs, *, plain: bool = False) -> None:
        self.engine, self.inputs, self.plain, self.outcome = engine, copy(inputs), plain, Outcome()
        self.inputs.encoder = engine.prompts  # the runner may have less context than the checkpoint
        if plain:
            self.inputs.settings = without_drafts(inputs.settings)
        self.model = from_engine(cast("Engine", engine))  # the mixin takes the stock engine too


class JobRun:
    """Making one checks every row, so make it before the weights are loaded."""

    def __init__(self, job: Job, inputs: JobInputs, device: str, journal: Journal | None) -> None:
        self._job, self._inputs, self._device, self._journal = job, inputs, device, journal
        self._survey = survey(job, inputs, journal)
        self._batch_size = min(job.rows, self._survey.sequences)
        self._lengths: tuple[int | None, ...] = job.simulate_dyn_prompt or (None,)

    def run(self, engine: BaseEngine) -> Outcome:
        job = self._job
        sides = [_Side(engine, self._inputs)]
        if job.compare:
            sides.append(_Side(self._baseline(engine), self._inputs, plain=True))
        outcome = sides[0].outcome
        outcome.warmup_seconds = self._warm_up(sides)
        if self._journal is not None:
            self._begin(self._journal, sides[0])
        try:
            with Profiler(job.options.gaudi, self._device) as profiler:
                for iteration in range(1 if job.from_file else job.n_iterations):
                    for side in sides:
                        self._iterate(side, iteration, None if side.plain else profiler)
                    if not job.from_file:
                        profiler.sequence()
        except KeyboardInterrupt:  # which keeps what there is
            if not (job.from_file or outcome.statistics.tokens):
                raise
            outcome.interrupted = True
        if job.compare and not outcome.interrupted:
            self._compare(*sides)
        return outcome

    def _baseline(self, engine: BaseEngine) -> BaseEngine:
        """On a Gaudi, the speed to beat is optimum-habana's own."""
        model = getattr(engine.target, "model", None) if isinstance(engine, Engine) else None
        if self._device == "hpu" and model is not None and self._job.suits_stock:
            from gaudi_spec.loading import stock  # late, since it imports much of transformers

            return stock.from_model(model, self._job.options, engine.prompts)
        return engine

    def _warm_up(self, sides: list[_Side]) -> float:
        job, capacity, start = self._job, self._survey.capacity, time.perf_counter()
        if job.default_length or self._inputs.rows.has_lines:
            self._batch_size = sides[0].engine.rows_that_fit(self._batch_size, capacity)
        for side in sides:
            side.engine.reserve(self._batch_size, capacity)
        for iteration in range(job.warmup):
            logger.info("Warming up, iteration %d of %d.", iteration + 1, job.warmup)
            for length in dict.fromkeys(self._lengths):
                for side in sides:
                    requests = (one.request for item in side.inputs.all(length) for one in item.sequences)
                    side.engine.reset()
                    self._decode(side, islice(requests, self._batch_size if job.from_file else None), lambda *_: None)
        synchronize(self._device)
        return time.perf_counter() - start

    def _begin(self, journal: Journal, side: _Side) -> None:
        """Only now that all has loaded is anything in the folder changed."""
        if journal.earlier and journal.earlier.lacks_instruction_set:
            check_repeats(side.engine, side.inputs, journal)
        journal.begin(without=self._survey.stale)
        if self._job.resume:
            again = f"; {len(self._survey.stale)} are decoded again, with more room" if self._survey.stale else ""
            logger.info("Resuming: %d of %d sequences are done%s.", len(journal), self._survey.sequences, again)

    def _iterate(self, side: _Side, iteration: int, profiler: Profiler | None) -> None:
        job, journal, outcome = self._job, self._journal, side.outcome
        done, terminal = 0 if journal is None else len(journal), sys.stdout.isatty()
        live = iteration == 0 and terminal and not job.from_file
        side.engine.reset()
        transcript = Transcript(readable=terminal or job.compare, live=live, plain=side.plain, mute=iteration > 0)
        bar = progress_bar(
            description="Decoding" if job.from_file else f"Iteration {iteration + 1} of {job.n_iterations}",
            total=self._survey.sequences * (job.settings.max_new_tokens if job.raw else 1),
            initial=done,
            unit="token" if job.raw else "sequence",
            smoothing=0,  # time left comes from the mean rate, since sequences finish in bursts
            disable=live or None,
        )
        this = OnePass(job, side.inputs, journal, transcript, outcome)
        if iteration == 0:
            outcome.generations = this.generations  # the first is the one that is shown and kept

        def on_token(request: Request, token: Token) -> None:
            if profiler and request is this.oldest:
                profiler.token()
            this.add(request, token)
            if profiler and job.from_file and token.finish_reason:
                profiler.sequence()
            bar.update(int(job.raw or token.finish_reason is not None))

        meter = EnergyMeter(self._device)
        try:
            with meter, closing(transcript), bar, closing(this):
                self._decode(side, this.requests(self._lengths[iteration % len(self._lengths)]), on_token)
        finally:
            outcome.seconds += this.seconds
            metered = meter.joules is not None and not done and (iteration == 0 or outcome.joules is not None)
            outcome.joules = (outcome.joules or 0) + (meter.joules or 0) if metered else None
            outcome.advice = side.engine.advice()

    def _decode(self, side: _Side, requests: Iterable[Request], on_token: Callable[[Request, Token], None]) -> None:
        if self._job.raw:  # upstream's benchmark, which measures the model's own `generate`
            listed = list(requests)
            side.model.generate(
                [list(one.prompt_ids) for one in listed],
                settings=side.inputs.settings,
                batch_size=self._batch_size,
                on_token=lambda number, token: on_token(listed[number], token),
            )
        else:
            with closing(side.engine.run(requests, batch_size=self._batch_size)) as tokens:
                for token in tokens:
                    on_token(token.request, token)

    def _compare(self, side: _Side, plain: _Side) -> None:
        outcome, settings = side.outcome, side.inputs.settings
        requests = [one.request for item in side.inputs.all(self._lengths[0]) for one in item.sequences]
        comparison = compare(side.engine, outcome, plain.outcome, requests)
        sampled_apart = not settings.greedy and (settings.acceptance == "rejection" or plain.engine is not side.engine)
        outcome.comparison_lines = list(comparison.lines(self._job.num_return_sequences, sampled_apart))
        outcome.extra["comparison"] = asdict(comparison) | {
            "plain_output": [[generation.output] for generation in plain.outcome.generations()],
            "plain_token_ids": [generation.token_ids for generation in plain.outcome.generations()],
        }
