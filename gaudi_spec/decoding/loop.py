"""The one loop: schedule, draft, verify, commit. Plain decoding is a round with no drafts.

target     the model whose answer the user wants
drafter    anything that proposes tokens, such as an assistant model or a lookup in the text so far
row        one sequence of the KV cache; a slot is a token's position in its row
prefill    reading a prompt into the cache, a chunk at a time
window     the last committed token followed by the drafts: what the target reads in one step
runner-up  a second choice for a draft, verified in a spare position of the window and never stored in the cache
"""

from collections.abc import Callable, Iterator
from typing import Any

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.pacing.pacer import Pacer
from gaudi_spec.decoding.request import Choice, Request, Token
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling.host_sampler import with_logprobs
from gaudi_spec.decoding.sampling.sampler import sampler_for
from gaudi_spec.decoding.scheduler import Scheduler
from gaudi_spec.errors import require
from gaudi_spec.prefixes.store import PrefixStore
from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Window


class Loop:
    """Decodes up to `target.rows` requests at once. Requests come and go between calls to `advance`."""

    def __init__(
        self, target: Runner, pacer: Pacer, tokenizer: Any, clock: Callable[[], float], store: PrefixStore | None = None
    ) -> None:
        self.closed = False  # no further request will come, so the run lasts as long as its slowest row
        self._target = target
        self._pacer = pacer
        self._tokenizer = tokenizer
        self._clock = clock
        self._sampler = sampler_for(target)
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
        closed = self.closed and not self._scheduler.queue
        drafts = self._pacer.draft(decoding, list(map(self._room, decoding)), closed, bool(prefill), under_way)
        windows = [*map(_window, decoding, drafts), *prefill.values()]
        rows = decoding + [row for row, chunk in prefill.items() if chunk.wanted]
        drafts += [Draft()] * (len(rows) - len(decoding))
        run_ahead = self._pacer.stays_plain and len(decoding) == len(self._scheduler.rows)

        with self._pacer.timing(windows, run_ahead):
            choices = self._sampler.verify(windows, rows, drafts, run_ahead)
            for row, chunk in prefill.items():
                row.cached, row.prefilling = chunk.end, not chunk.wanted
            blocks = [self._commit(*outcome) for outcome in zip(rows, drafts, choices, strict=True)]

        for row, draft in zip(decoding, drafts, strict=False):
            row.completion.rounds += 1
            row.completion.drafted += len(draft.tokens)
        self._pacer.learn([[token.id for token in block] for block in blocks[: len(decoding)]])
        for row in rows:
            if row.completion.finish_reason:
                self._end(row)
        return [token for block in blocks for token in block]

    def _commit(self, row: Row, draft: Draft, choices: Iterator[Choice]) -> list[Token]:
        """Commit the target's tokens for as long as they are the drafts, and then one more."""
        tokens = []
        for depth, guess in enumerate([*draft.tokens, None]):
            row.cached = len(row.ids)  # slots past this hold rejected drafts, and are overwritten later
            choice = next(choices)
            runner_up = draft.runner_ups and (depth, choice.token) in draft.runner_ups
            tokens.append(row.commit(choice, draft.origin if choice.token == guess or runner_up else "target"))
            if runner_up and not row.completion.finish_reason:  # the next window reads it again, to store it
                tokens.append(row.commit(next(choices), "target"))
            if row.completion.finish_reason or choice.token != guess:
                break
        return tokens

    def _score(self, chunks: dict[Row, Window]) -> None:
        """Prefill the chunks, and keep the log-probability of the prompt's next token at each position."""
        logits = iter(self._target.step(list(chunks.values())).numpy())
        for row, chunk in chunks.items():
            for token in row.ids[chunk.start + 1 : chunk.end + 1]:
                row.completion.prompt_logprobs.append(with_logprobs(token, next(logits), row.settings.logprobs or 0))
            row.cached = chunk.end

    def _room(self, row: Row) -> int:
        """How many drafts could be of use: the target adds a token of its own."""
        traits = self._target.traits
        room = min(row.remaining - 1, MAX_DRAFTS * traits.drafts, traits.chunk - row.uncached)
        if traits.rope_switch is not None and not row.long:
            room = min(room, traits.rope_switch - len(row.ids))
        return room

    def _begin(self, request: Request, index: int) -> Row:
        row = Row(request, index, self._tokenizer, self._target.vocab_size, self._clock)
        self._pacer.begin(row)
        return row

    def _end(self, row: Row) -> None:
        self._scheduler.release(row)
        self._pacer.end(row)


def _window(row: Row, draft: Draft) -> Window:
    tokens, drafts = row.ids[row.cached :] + draft.tokens, len(draft.tokens)
    runner_ups = [(len(row.ids) + depth, token) for depth, token in draft.runner_ups] if draft.runner_ups else []
    return Window(row.index, row.cached, tokens, drafts + 1, row.long, runner_ups, drafts)
