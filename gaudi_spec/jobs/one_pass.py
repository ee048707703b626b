"""One pass over the rows: it hands out what is left to decode, and makes records of the tokens that come back."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from gaudi_spec.apis.batch import result_line
from gaudi_spec.decoding.request import Completion, Request, Token
from gaudi_spec.engine.arguments import unfinished
from gaudi_spec.engine.statistics import Statistics
from gaudi_spec.errors import InputError
from gaudi_spec.jobs.inputs import JobInputs, RowRequests
from gaudi_spec.jobs.job import Job
from gaudi_spec.jobs.journal import Journal
from gaudi_spec.jobs.outcome import Ending, Generation, Outcome, written
from gaudi_spec.jobs.transcript import Transcript
from gaudi_spec.workloads.rules import Rules


@dataclass
class _OpenRow:
    item: RowRequests
    as_read: list[str]
    completions: dict[int, Completion] = field(default_factory=dict)  # by sample, until each is recorded
    requests: list[Request] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # of a provider's line, for its response


class OnePass:
    """A file's records go to its journal, or nowhere, so that any number of rows takes the same memory."""

    def __init__(
        self, job: Job, inputs: JobInputs, journal: Journal | None, transcript: Transcript, outcome: Outcome
    ) -> None:
        self._job, self._inputs, self._journal, self._transcript = job, inputs, journal, transcript
        self._outcome, self._counts = outcome, not outcome.endings  # the answers of later iterations are not kept
        self._provider = inputs.rows.provider
        self._active: dict[Request, tuple[_OpenRow, int]] = {}  # with its sample's number
        self._kept: dict[tuple[int, int], Generation] = {}
        self._repeats: Counter[int] = Counter()
        self._start = time.perf_counter() - (0.0 if journal is None else journal.seconds)
        self.seconds = 0.0  # once it is closed; a resumed run's earlier time is included

    @property
    def oldest(self) -> Request:
        return next(iter(self._active))

    def generations(self) -> Iterable[Generation]:
        return map(self._kept.__getitem__, sorted(self._kept)) if self._journal is None else self._journal

    def requests(self, length: int | None) -> Iterable[Request]:
        """A file's are read as they are asked for. Rows that are done or cannot be are dealt with on the way."""
        requests = (request for item in self._inputs.all(length) for request in self._open(item))
        return requests if self._job.from_file else list(requests)

    def add(self, request: Request, token: Token) -> None:
        row, sample = self._active[request]
        row.completions[sample] = token.completion
        if self._provider:
            row.tokens.append(token)
        if not token.finish_reason:
            self._transcript.grow((row.item.index, sample), written(token.completion))
            return
        del self._active[request]
        if not self._provider:
            self._keep(row, self._generation(row, sample))
        elif not any(one in self._active for one in row.requests):
            self._respond(row, self._provider)

    def close(self) -> None:
        """After Ctrl-C, what there is of the answers to --prompt is kept."""
        self.seconds = time.perf_counter() - self._start
        for row, sample in () if self._job.from_file else self._active.values():
            generation = self._kept[row.item.index, sample] = self._generation(row, sample)
            self._outcome.statistics += generation.statistics

    def _open(self, item: RowRequests) -> Iterator[Request]:
        count = self._inputs.count(item)
        row = _OpenRow(item, [self._inputs.as_read(one) for one in item.sequences] or [""] * count)
        for sample in range(count):
            prompt = item.sequences[sample].prompt if item.sequences else item.row.prompt
            place = item.index, sample
            self._transcript.begin(place, prompt, row.as_read[sample], chat=item.chat, last=sample == count - 1)
            request = None if item.error else self._numbered(item, item.sequences[sample].request)
            if self._journal is not None and (generation := self._journal.get(*place)):
                self._show(row, generation)
            elif request is None:
                result = self._provider and result_line(self._provider, item.row.fields, item.index, item.error)
                failure = Generation(
                    *place, prompt, error=str(item.error), fields=item.row.fields, result=result or None
                )
                self._keep(row, failure)
            else:
                row.completions[sample] = Completion(request)
                row.requests.append(request)
                self._active[request] = row, sample
        yield from row.requests

    def _numbered(self, item: RowRequests, request: Request) -> Request:
        """A prompt that is given twice is sampled twice, in --prompt and in a provider's lines that have no seed."""
        line = item.row.line
        if self._job.from_file and not (line and line.provider and line.body.get("seed") is None):
            return request
        self._repeats[key := hash(request.prompt_ids)] += 1
        return replace(request, sample=self._repeats[key] - 1)

    def _generation(self, row: _OpenRow, sample: int) -> Generation:
        item, completion, statistics = row.item, row.completions[sample], Statistics()
        statistics.add(completion)
        statistics.first_token_seconds += item.seconds * bool(completion.token_ids)
        current = self._job.rules == Rules.CURRENT
        return Generation(
            item.index,
            sample,
            item.sequences[sample].prompt,
            text=completion.text,
            output=row.as_read[sample] + (written(completion) if current else completion.text),
            token_ids=completion.token_ids,
            finish_reason=completion.finish_reason,
            error=completion.error or (unfinished(completion, item.settings) if current else None),
            statistics=statistics,
            reasoning=completion.reasoning,
            tool_calls=[{"id": one.id, "name": one.name, "arguments": one.arguments} for one in completion.tool_calls],
            fields=item.row.fields if self._job.from_file else {},
        )

    def _respond(self, row: _OpenRow, provider: str) -> None:
        item, tokenizer = row.item, self._inputs.encoder.tokenizer
        response: object = InputError(f"This is not a line of the batch file's kind, {provider}'s.")
        if item.asked and item.row.line and item.row.line.provider == provider:
            try:
                response = item.asked.response(self._job.model_name_or_path, row.requests, row.tokens, tokenizer)
            except InputError as error:
                response = error
        result = result_line(provider, item.row.fields, item.index, response)
        for sample in sorted(row.completions):
            self._keep(row, replace(self._generation(row, sample), result=None if sample else result))

    def _keep(self, row: _OpenRow, generation: Generation) -> None:
        if self._journal is not None:
            self._journal.append(generation, time.perf_counter() - self._start)
        elif not self._job.from_file:
            self._kept[generation.index, generation.sample] = generation
        self._show(row, generation)

    def _show(self, row: _OpenRow, generation: Generation) -> None:
        cut = self._cut(row.item, generation)
        self._outcome.statistics += generation.statistics
        if self._counts:
            self._outcome.endings.update(filter(None, ["answer", cut, "error" if generation.error else None]))
        note = (
            f"error: {generation.error}"
            if generation.error
            else cut and f"cut after {len(generation.token_ids)} tokens"
        )
        text = generation.output.removeprefix(row.as_read[generation.sample])
        self._transcript.finish((generation.index, generation.sample), text, note)

    def _cut(self, item: RowRequests, generation: Generation) -> Ending | None:
        """Under --ignore_eos an answer is meant to end at the limit."""
        if generation.finish_reason != "length":
            return None
        if len(generation.token_ids) < item.settings.max_new_tokens:
            return "context"
        if item.settings.ignore_eos and not item.settings.constraint:
            return None
        return "limit" if item.settings.max_new_tokens == self._job.settings.max_new_tokens else "own limit"
