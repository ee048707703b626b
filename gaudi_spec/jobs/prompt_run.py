"""A run over the prompts of the command line: warmed up, repeated, and perhaps compared with plain decoding."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from itertools import cycle, islice
from typing import Any

from gaudi_spec.decoding.request import Completion, Token
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import InputError
from gaudi_spec.gaudi.statistics import EnergyMeter, synchronize
from gaudi_spec.host.profiler import Profiler
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.jobs.compare import compare, without_drafts
from gaudi_spec.jobs.generation import Generation
from gaudi_spec.jobs.inputs import Input, Inputs
from gaudi_spec.jobs.job import Job
from gaudi_spec.jobs.totals import Outcome, Totals
from gaudi_spec.jobs.transcript import Transcript
from gaudi_spec.loading import stock
from gaudi_spec.mixin import from_engine
from gaudi_spec.workloads import Prompt

logger = logging.getLogger(__name__)


@dataclass
class _Side:
    """One way of decoding the prompts. A comparison has two."""

    engine: Any
    settings: Settings
    plain: bool = False
    totals: Totals = field(default_factory=Totals)
    answers: dict[int, Completion] = field(default_factory=dict)  # of the first timed iteration, by number
    generations: list[Generation] = field(default_factory=list)  # likewise, in order
    advice: str | None = None

    def __post_init__(self) -> None:
        self.model = from_engine(self.engine)


class PromptRun:
    """Making one checks every prompt, so make it before the weights are loaded."""

    def __init__(self, job: Job, prompts: Sequence[Prompt], inputs: Inputs, device: str) -> None:
        self._job = job
        self._prompts = prompts
        self._inputs = inputs
        self._device = device
        self._lengths: tuple[int | None, ...] = job.simulate_dyn_prompt or (None,)
        self._longest = max(len(item.ids) for length in self._lengths for item in self._read(length))

    def run(self, engine: Any) -> Outcome:
        job = self._job
        sides = [_Side(engine, self._inputs.settings)]
        if job.compare:
            sides.append(_Side(self._baseline(engine), without_drafts(self._inputs.settings), plain=True))
        warmup_seconds = self._warm_up(sides)
        interrupted = False
        try:
            with Profiler(job.options.gaudi, self._device) as profiler:
                for iteration, length in enumerate(islice(cycle(self._lengths), job.n_iterations)):
                    for side in sides:  # in turns, so that a drifting clock or load meets both alike
                        self._iterate(side, iteration, length, None if side.plain else profiler)
                    profiler.sequence()
        except KeyboardInterrupt:
            if not sides[0].answers:
                raise
            interrupted = True
        outcome = Outcome(sides[0].totals, lambda: sides[0].generations, warmup_seconds, sides[0].advice, interrupted)
        if job.compare and not interrupted:
            self._compare(outcome, *sides)
        return outcome

    def _read(self, length: int | None) -> list[Input]:
        items = []
        for number, prompt in enumerate(self._prompts, 1):
            try:
                items.append(self._inputs.read(prompt, length))
            except InputError as error:
                raise InputError(f"Prompt {number}: {error}" if len(self._prompts) > 1 else str(error)) from None
        return items

    def _baseline(self, engine: Any) -> Any:
        """On a Gaudi, the speed to beat is optimum-habana's own."""
        model = getattr(engine.target, "model", None)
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

    def _iterate(self, side: _Side, iteration: int, length: int | None, profiler: Profiler | None) -> None:
        """One timed pass over the prompts. The first is the one that is shown and kept."""
        job, samples = self._job, self._job.num_return_sequences
        first, terminal = iteration == 0, sys.stdout.isatty()
        answers = side.answers if first else {}
        side.engine.reset()
        with ExitStack() as stack:
            meter = EnergyMeter(self._device)
            stack.callback(lambda: side.totals.add_energy(meter.joules))
            stack.enter_context(meter)
            start = time.perf_counter()
            items = self._read(length)
            tokenizing = time.perf_counter() - start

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
                if number not in answers:
                    answers[number] = token.completion
                    if transcript:
                        item = items[number // samples]
                        transcript.begin(number, item.prompt, self._inputs.as_read(item), item.chat)
                if transcript:
                    transcript.add(number, token.text, token.finish_reason is not None)
                if profiler and number == 0:
                    profiler.token()
                bar.update()

            stack.callback(self._record, side, items, answers, start, tokenizing)  # after Ctrl-C too
            self._generate(side, items, on_token)
        side.advice = side.engine.advice()

    def _record(
        self, side: _Side, items: list[Input], answers: dict[int, Completion], start: float, tokenizing: float
    ) -> None:
        side.totals.seconds += time.perf_counter() - start
        side.totals.first_token_seconds += tokenizing * len(answers) / len(items)
        samples, generations = self._job.num_return_sequences, []
        for number in range(len(items) * samples):
            index, sample = divmod(number, samples)
            item = items[index]
            generation = Generation(index, sample, item.prompt)
            if number in answers:
                generation = Generation.of(index, sample, item.prompt, self._inputs.as_read(item), answers[number])
            side.totals.add(generation)
            generations.append(generation)
        side.generations = side.generations or generations

    def _compare(self, outcome: Outcome, side: _Side, plain: _Side) -> None:
        answers, others = ([one.answers[number] for number in sorted(one.answers)] for one in (side, plain))
        comparison = compare(side.engine, side.totals, plain.totals, answers, others)
        sampled_apart = not side.settings.greedy and (
            side.settings.acceptance == "rejection" or plain.engine is not side.engine
        )
        outcome.comparison_lines = list(comparison.lines(self._job.num_return_sequences, sampled_apart))
        outcome.extra["comparison"] = asdict(comparison) | {
            "plain_output": [[generation.output] for generation in plain.generations],
            "plain_token_ids": [generation.token_ids for generation in plain.generations],
        }
