"""A run over the prompts of the command line: warmed up, repeated, and perhaps compared with plain decoding."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import cast

from gaudi_spec.bench.race import Contender, race
from gaudi_spec.bench.timing import Run, Stopwatch, total
from gaudi_spec.decoding.request import Completion, Token
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.engine.engine import Engine
from gaudi_spec.errors import InputError
from gaudi_spec.gaudi.statistics import EnergyMeter, synchronize
from gaudi_spec.host.profiler import Profiler
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.jobs.compare import compare, without_drafts
from gaudi_spec.jobs.generation import Generation
from gaudi_spec.jobs.inputs import Input, Inputs
from gaudi_spec.jobs.job import Job
from gaudi_spec.jobs.outcome import Outcome
from gaudi_spec.jobs.transcript import Transcript
from gaudi_spec.loading import stock
from gaudi_spec.mixin import from_engine
from gaudi_spec.workloads import Prompt

logger = logging.getLogger(__name__)


@dataclass
class _Side:
    """One way of decoding the prompts. A comparison has two."""

    engine: BaseEngine
    settings: Settings
    plain: bool = False
    generations: list[Generation] = field(default_factory=list)  # of the first timed iteration, in order,
    answers: dict[int, Completion] = field(default_factory=dict)  # and by number
    outcome: Outcome = field(init=False)

    def __post_init__(self) -> None:
        self.model = from_engine(cast("Engine", self.engine))  # the mixin takes the stock engine too
        self.outcome = Outcome(lambda: self.generations)


class PromptRun:
    """Making one checks every prompt, so make it before the weights are loaded."""

    def __init__(self, job: Job, prompts: Sequence[Prompt], inputs: Inputs, device: str) -> None:
        self._job = job
        self._prompts = prompts
        self._inputs = inputs
        self._device = device
        self._lengths: tuple[int | None, ...] = job.simulate_dyn_prompt or (None,)
        self._longest = max(len(item.ids) for length in self._lengths for item in self._read(length))

    def run(self, engine: BaseEngine) -> Outcome:
        job, settings = self._job, self._inputs.settings
        sides = {"drafted": _Side(engine, settings)}
        if job.compare:
            sides["plain"] = _Side(self._baseline(engine), without_drafts(settings), plain=True)
        outcome = sides["drafted"].outcome
        outcome.warmup_seconds = self._warm_up(list(sides.values()))
        runs = self._race(sides)
        outcome.seconds, outcome.joules = runs["drafted"].seconds, runs["drafted"].joules
        outcome.interrupted = any(run.interrupted for run in runs.values())
        if outcome.interrupted and not sides["drafted"].answers:
            raise KeyboardInterrupt
        if job.compare and not outcome.interrupted:
            self._compare(sides["drafted"], sides["plain"], runs["drafted"], runs["plain"])
        return outcome

    def _race(self, sides: dict[str, _Side]) -> dict[str, Run]:
        """Each side's total over the timed iterations. Ctrl-C ends them, and keeps what they have."""
        runs: dict[str, list[Run]] = {name: [] for name in sides}
        try:
            with Profiler(self._job.options.gaudi, self._device) as profiler:
                contenders = [
                    Contender(name, partial(self._iterate, side, None if side.plain else profiler), side.engine.reset)
                    for name, side in sides.items()
                ]
                for iteration in range(self._job.n_iterations):
                    latest = race(contenders, iteration, partial(EnergyMeter, self._device))
                    for name, run in latest.items():
                        runs[name].append(run)
                    if any(run.interrupted for run in latest.values()):
                        break
                    profiler.sequence()
        except KeyboardInterrupt:  # between two runs
            runs["drafted"].append(Run(interrupted=True))
        return {name: total(side_runs) for name, side_runs in runs.items()}

    def _read(self, length: int | None) -> list[Input]:
        items = []
        for number, prompt in enumerate(self._prompts, 1):
            try:
                items.append(self._inputs.read(prompt, length))
            except InputError as error:
                raise InputError(f"Prompt {number}: {error}" if len(self._prompts) > 1 else str(error)) from None
        return items

    def _baseline(self, engine: BaseEngine) -> BaseEngine:
        """On a Gaudi, the speed to beat is optimum-habana's own."""
        model = getattr(engine.target, "model", None) if isinstance(engine, Engine) else None
        if self._device == "hpu" and model is not None and self._job.suits_stock:
            return stock.from_model(model, self._job.options, engine.prompts)
        return engine

    def _warm_up(self, sides: list[_Side]) -> float:
        job, start = self._job, time.perf_counter()
        rows = min(job.rows, len(self._prompts) * job.num_return_sequences)
        for side in sides:
            side.engine.reserve(rows, self._inputs.capacity(self._longest))
        for iteration in range(job.warmup):
            logger.info("Warming up, iteration %d of %d.", iteration + 1, job.warmup)
            for length in dict.fromkeys(self._lengths):
                for side in sides:
                    side.engine.reset()
                    self._generate(side, self._read(length), lambda *_: None)
        synchronize(self._device)
        return time.perf_counter() - start

    def _generate(self, side: _Side, items: list[Input], on_token: Callable[[int, Token], None]) -> None:
        side.model.generate(
            [item.ids for item in items],
            settings=side.settings,
            num_return_sequences=self._job.num_return_sequences,
            batch_size=self._job.rows,
            on_token=on_token,
        )

    def _iterate(self, side: _Side, profiler: Profiler | None, iteration: int) -> Run:
        """One timed pass over the prompts. The first is the one that is shown and kept."""
        job, samples = self._job, self._job.num_return_sequences
        first, terminal = iteration == 0, sys.stdout.isatty()
        stopwatch, start = Stopwatch(len(self._prompts) * samples, job.rows), time.perf_counter()
        items = self._read(self._lengths[iteration % len(self._lengths)])
        tokenizing = time.perf_counter() - start
        interrupted = False
        with ExitStack() as stack:
            transcript = None
            if first:
                transcript = Transcript(samples, readable=terminal or job.compare, live=terminal, plain=side.plain)
                stack.enter_context(closing(transcript))
            bar = stack.enter_context(
                progress_bar(
                    description=f"Iteration {iteration + 1} of {job.n_iterations}",
                    total=len(items) * samples * side.settings.max_new_tokens,
                    unit="token",
                    disable=(first and terminal) or None,
                )
            )

            def on_token(number: int, token: Token) -> None:
                if transcript and number not in stopwatch.answers:
                    item = items[number // samples]
                    transcript.begin(number, item.prompt, self._inputs.as_read(item), item.chat)
                stopwatch.add(number, token)
                if transcript:
                    transcript.add(number, token.text, token.finish_reason is not None)
                if profiler and number == 0:
                    profiler.token()
                bar.update()

            try:
                self._generate(side, items, on_token)
            except KeyboardInterrupt:
                interrupted = True
        self._record(side, items, stopwatch.answers, tokenizing)
        return replace(stopwatch.read(), interrupted=interrupted)

    def _record(self, side: _Side, items: list[Input], answers: dict[int, Completion], tokenizing: float) -> None:
        side.outcome.statistics.first_token_seconds += tokenizing * len(answers) / len(items)
        side.outcome.advice = side.engine.advice()
        samples, generations = self._job.num_return_sequences, []
        for number in range(len(items) * samples):
            index, sample = divmod(number, samples)
            item = items[index]
            generation = Generation(index, sample, item.prompt)
            if number in answers:
                generation = Generation.of(index, sample, item.prompt, self._inputs.as_read(item), answers[number])
            side.outcome.add(generation)
            generations.append(generation)
        if not side.generations:
            side.generations, side.answers = generations, answers

    def _compare(self, side: _Side, plain: _Side, run: Run, plain_run: Run) -> None:
        outcome, comparison = side.outcome, compare(side.engine, run, plain_run, side.answers)
        sampled_apart = not side.settings.greedy and (
            side.settings.acceptance == "rejection" or plain.engine is not side.engine
        )
        outcome.comparison_lines = list(comparison.lines(self._job.num_return_sequences, sampled_apart))
        outcome.extra["comparison"] = asdict(comparison) | {
            "plain_output": [[generation.output] for generation in plain.generations],
            "plain_token_ids": [generation.token_ids for generation in plain.generations],
        }
