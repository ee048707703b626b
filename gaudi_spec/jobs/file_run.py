"""A run over a prompt file or a dataset: one pass, in constant memory, that can be resumed."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import cast

from gaudi_spec.decoding.request import Request, Token
from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.errors import InputError, require
from gaudi_spec.gaudi.statistics import EnergyMeter, synchronize
from gaudi_spec.host.profiler import Profiler
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.jobs.generation import Generation
from gaudi_spec.jobs.inputs import Input, Inputs
from gaudi_spec.jobs.job import Job
from gaudi_spec.jobs.journal import Journal
from gaudi_spec.jobs.outcome import Outcome
from gaudi_spec.jobs.transcript import Transcript
from gaudi_spec.workloads import Prompt, PromptSet

logger = logging.getLogger(__name__)

_ERRORS_NAMED = 5


class FileRun:
    """Making one checks every prompt, so make it before the weights are loaded."""

    def __init__(self, job: Job, prompts: PromptSet, inputs: Inputs, device: str, journal: Journal | None) -> None:
        self._job = job
        self._prompts = prompts
        self._inputs = inputs
        self._device = device
        self._journal = journal
        self._longest = self._survey()
        self._outcome = Outcome(lambda: () if journal is None else journal)
        self._active: dict[Request, tuple[int, Input, str]] = {}  # its prompt's index, the prompt, and it as read

    def run(self, engine: BaseEngine) -> Outcome:
        job, journal, outcome = self._job, self._journal, self._outcome
        total = len(self._prompts) * job.num_return_sequences
        rows = min(job.rows, total)
        outcome.warmup_seconds = self._warm_up(engine, rows)
        done = 0 if journal is None else len(journal)
        if job.resume:
            logger.info("Resuming: %d of %d sequences are done.", done, total)

        self._transcript = Transcript(job.num_return_sequences, readable=sys.stdout.isatty(), live=False)
        # Time left comes from the mean rate, since sequences finish in bursts.
        self._bar = progress_bar(description="Decoding", total=total, initial=done, unit="sequence", smoothing=0)
        self._start = time.perf_counter() - (0.0 if journal is None else journal.seconds)
        with EnergyMeter(self._device) as meter, closing(self._transcript), self._bar:
            try:
                self._decode(engine, rows)
            except KeyboardInterrupt:
                outcome.interrupted = True
            outcome.seconds = time.perf_counter() - self._start
        outcome.joules = None if done else meter.joules  # the meter did not see the earlier part
        outcome.advice = engine.advice()
        return outcome

    def _survey(self) -> int:
        """The length of the longest prompt that can be decoded. Those that cannot are reported now."""
        longest, failures, named = 0, 0, []
        for number, prompt in enumerate(progress_bar(self._prompts, description="Checking", unit="prompt"), 1):
            try:
                longest = max(longest, len(self._inputs.read(prompt).ids))
            except InputError as error:
                failures += 1
                if failures <= _ERRORS_NAMED:
                    named.append(f"Prompt {number}: {error}")
        require(longest, f"No prompt can be decoded. {''.join(named[:1])}")
        for message in named:
            logger.warning("%s", message)
        if failures:
            logger.warning("%d of %d prompts will be recorded as errors.", failures, len(self._prompts))
        return longest

    def _warm_up(self, engine: BaseEngine, rows: int) -> float:
        start = time.perf_counter()
        engine.reserve(rows, self._inputs.capacity(self._longest))
        for iteration in range(self._job.warmup):
            logger.info("Warming up, iteration %d of %d.", iteration + 1, self._job.warmup)
            batch = [engine.prompts.request(item.ids, self._inputs.settings) for item in islice(self._usable(), rows)]
            list(engine.run(batch, batch_size=rows))
            engine.reset()
        synchronize(self._device)
        return time.perf_counter() - start

    def _usable(self) -> Iterator[Input]:
        for prompt in self._prompts:
            with suppress(InputError):
                yield self._inputs.read(prompt)

    def _decode(self, engine: BaseEngine, rows: int) -> None:
        samples = self._job.num_return_sequences
        tokens = cast("Generator[Token]", engine.run(self._requests(engine), batch_size=rows))
        with Profiler(self._job.options.gaudi, self._device) as profiler, closing(tokens):
            for token in tokens:
                request = token.request
                index, item, as_read = self._active[request]
                if request is next(iter(self._active)):
                    profiler.token()
                if token.finish_reason:
                    self._keep(Generation.of(index, request.sample, item.prompt, as_read, token.completion))
                    del self._active[request]
                    profiler.sequence()
                self._transcript.add(index * samples + request.sample, token.text, token.finish_reason is not None)

    def _requests(self, engine: BaseEngine) -> Iterator[Request]:
        """What is left to decode. Sequences that are done or cannot be are dealt with on the way."""
        samples = self._job.num_return_sequences
        for index, prompt in enumerate(self._prompts):
            item = self._try(prompt)
            for sample in range(samples):
                number = index * samples + sample
                if self._journal is not None and number in self._journal:
                    self._outcome.add(generation := self._journal[number])
                    self._show(number, generation, item)
                elif isinstance(item, str):
                    self._keep(generation := Generation(index, sample, prompt, error=item))
                    self._show(number, generation, item)
                else:
                    request = engine.prompts.request(item.ids, self._inputs.settings, sample=sample)
                    as_read = self._inputs.as_read(item)
                    self._active[request] = index, item, as_read
                    self._transcript.begin(number, prompt, as_read, item.chat)
                    yield request

    def _try(self, prompt: Prompt) -> Input | str:
        try:
            return self._inputs.read(prompt)
        except InputError as error:
            return str(error)

    def _keep(self, generation: Generation) -> None:
        if self._journal is not None:
            self._journal.append(generation, time.perf_counter() - self._start)
        self._outcome.add(generation)
        self._bar.update()

    def _show(self, number: int, generation: Generation, item: Input | str) -> None:
        as_read = generation.output.removesuffix(generation.text)
        self._transcript.begin(number, generation.prompt, as_read, isinstance(item, Input) and item.chat)
        self._transcript.add(number, f"[error: {generation.error}]" if generation.error else generation.text, True)
