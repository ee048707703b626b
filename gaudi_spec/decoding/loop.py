"""The one loop: schedule, plan, verify, commit. Plain decoding is a round with no drafts.

target     the model whose answer the user wants
drafter    anything that proposes tokens, such as an assistant model or a lookup in the text so far
row        one sequence of the KV cache; a slot is a token's place in its row
prefill    reading a prompt into the cache, a chunk at a time
tree       a row's drafts: its root is the last committed token, and each node may follow its parent
window     the root followed by the drafts that are worth verifying: what the target reads in one step
"""

from collections.abc import Callable, Iterator
from typing import Any

from gaudi_spec.decoding.draft import ROOT, Draft
from gaudi_spec.decoding.planning.planner import Planner
from gaudi_spec.decoding.request import Choice, Request, Token
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling.host_sampler import with_logprobs
from gaudi_spec.decoding.sampling.sampler import Sampler
from gaudi_spec.decoding.scheduler import Scheduler
from gaudi_spec.errors import require
from gaudi_spec.prefixes.store import PrefixStore
from gaudi_spec.runners.base import Path, Runner, Window, unless_chain


class Loop:
    """Decodes up to `target.rows` requests at once. Requests come and go between calls to `advance`."""

    def __init__(
        self,
        target: Runner,
        planner: Planner,
        sampler: Sampler,
        tokenizer: Any,
        clock: Callable[[], float],
        store: PrefixStore | None = None,
    ) -> None:
        self.closed = False  # no further request will come, so the run lasts as long as its slowest row
        self._target = target
        self._planner = planner
        self._tokenizer = tokenizer
        self._clock = clock
        self._sampler = sampler
        self._scheduler = Scheduler(target, self._begin, store)

    @property
    def pending(self) -> int:
        """The requests that have not ended."""
        return len(self._scheduler.rows) + len(self._scheduler.queue)

    @property
    def busy(self) -> bool:
        return self.pending > 0

    def open(self, rows: int) -> None:
        """Begin a run that uses at most this many rows at once."""
        self.cancel()  # Ctrl-C may have cut short the last run's cleanup
        self._scheduler.width, self.closed = rows, False

    def submit(self, request: Request) -> None:
        """Queue a request. It takes a row as soon as one is free."""
        length = len(request.prompt_ids) + request.settings.max_new_tokens
        require(
            length <= self._target.capacity,
            f"The prompt and its answer need {length} tokens, but the cache holds {self._target.capacity}. "
            "Raise --max_context, or ask for fewer new tokens.",
        )
        self._scheduler.queue.append(request)

    def cancel(self, request: Request | None = None) -> None:
        """Drop a request, or all of them."""
        for queued in [other for other in self._scheduler.queue if request in (None, other)]:
            self._scheduler.queue.remove(queued)
        for row in [row for row in self._scheduler.rows if request in (None, row.request)]:
            self._end(row)

    def advance(self) -> list[Token]:
        """One step of the target: a round, chunks of prompts, or both. Returns the tokens committed."""
        under_way = self._sampler.under_way  # a device runs one step ahead while rounds are plain
        decoding, prefill, scoring = self._scheduler.plan(decode_first=under_way)
        if scoring:
            self._score(scoring)
        if not (decoding or prefill):
            return []
        # Grow and cut.
        closed = self.closed and not self._scheduler.queue
        drafts = self._planner.plan(decoding, closed, bool(prefill), under_way)

        # Verify. The decoding rows come first in each list. A prompt's last chunk yields a token too, with no drafts.
        windows = [*map(_window, decoding, drafts), *prefill.values()]
        rows = decoding + [row for row, chunk in prefill.items() if chunk.wanted]
        drafts += [Draft() for _ in rows[len(decoding) :]]
        run_ahead = not self._planner.wants_drafts and len(decoding) == len(self._scheduler.rows)
        choices = self._sampler.verify(windows, rows, drafts, run_ahead)

        # Commit, and keep.
        for row, chunk in prefill.items():
            row.cached, row.prefilling = chunk.end, not chunk.wanted
        outcomes = list(map(_commit, rows, drafts, choices))
        paths = [path for _, path in outcomes[: len(decoding)]]
        self._target.keep(paths)
        for row, draft, path in zip(decoding, drafts, paths, strict=False):
            row.cached = path.start + len(path.drafts)  # later slots hold rejected drafts, and are overwritten
            row.completion.rounds += 1
            row.completion.drafted += max(draft.depths, default=0)

        committed = [[token.id for token in tokens] for tokens, _ in outcomes]
        self._planner.observe(windows, drafts, committed, uneven=under_way != self._sampler.under_way)
        for row in rows:
            if row.completion.finish_reason:
                self._end(row)
        return [token for tokens, _ in outcomes for token in tokens]

    def _score(self, chunks: dict[Row, Window]) -> None:
        """Prefill the chunks, and keep the log-probability of the prompt's next token at each position."""
        logits = iter(self._target.step(list(chunks.values())).numpy())
        for row, chunk in chunks.items():
            for token in row.ids[chunk.start + 1 : chunk.end + 1]:
                row.completion.prompt_logprobs.append(with_logprobs(token, next(logits), row.settings.logprobs or 0))
            row.cached = chunk.end

    def _begin(self, request: Request, index: int) -> Row:
        row = Row(request, index, self._tokenizer, self._target.vocab_size, self._clock)
        self._planner.begin(row)
        return row

    def _end(self, row: Row) -> None:
        self._scheduler.release(row)
        self._planner.end(row)


def _window(row: Row, draft: Draft) -> Window:
    tokens, drafts = row.ids[row.cached :] + draft.tokens, len(draft.tokens)
    return Window(row.index, row.cached, tokens, drafts + 1, row.long, unless_chain(draft.parents), drafts)


def _commit(row: Row, draft: Draft, choices: Iterator[Choice]) -> tuple[list[Token], Path]:
    """Commit the target's tokens, down the tree for as long as they were drafted there, and then one more.

    `choices` is lazy: penalties, noise and a grammar make each one depend on the commit before it.
    """
    tokens, path, start = list[Token](), list[int](), len(row.ids)
    while True:
        choice = next(choices)
        child = draft.child(path[-1] if path else ROOT, choice.token)
        tokens.append(row.commit(choice, "target" if child is None else draft.origins[child]))
        if child is None or row.completion.finish_reason:
            return tokens, Path(row.index, start, path)
        path.append(child)
