"""The one loop: draft, verify, commit. Plain decoding is a round with no drafts.

target     the model whose answer the user wants
drafter    anything that proposes tokens: an assistant model, or a lookup in the text so far
row        one sequence of the KV cache; a slot is a token's position in its row
window     the last committed token followed by the drafts: what the target reads in one step
second     a runner-up to a draft, verified in a spare position of the window and never stored in the cache
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.pacing.pacer import Pacer
from gaudi_spec.decoding.request import Request, Token
from gaudi_spec.decoding.row import Choice, Row
from gaudi_spec.decoding.sampling import device_sampler, host_sampler
from gaudi_spec.decoding.seating import Seating
from gaudi_spec.errors import require
from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Window


class Loop:
    """Decodes up to `target.rows` requests at once. Requests come and go between calls to `advance`."""

    def __init__(self, target: Runner, pacer: Pacer, tokenizer: Any, clock: Callable[[], float]) -> None:
        self.width = target.rows  # how many rows may be in use
        self._target = target
        self._pacer = pacer
        self._tokenizer = tokenizer
        self._clock = clock
        self._seating = Seating(target.rows)
        self._waiting: deque[Request] = deque()

    @property
    def free_rows(self) -> int:
        return max(self.width - len(self._seating.taken) - len(self._waiting), 0)

    @property
    def busy(self) -> bool:
        return bool(self._seating.taken or self._waiting)

    def submit(self, request: Request) -> None:
        """Queue a request. It takes a row as soon as one is free."""
        length = len(request.prompt_ids) + request.settings.max_new_tokens
        require(
            length <= self._target.capacity,
            f"The prompt and its answer need {length} tokens, but the cache holds {self._target.capacity}. "
            "Raise --max_context, or ask for fewer new tokens.",
        )
        self._waiting.append(request)

    def cancel(self, request: Request | None = None) -> None:
        """Drop a request, or all of them."""
        self._waiting = deque(other for other in self._waiting if request not in (None, other))
        for row in [row for row in self._seating.taken if request in (None, row.request)]:
            self._seating.leave(row)

    def advance(self) -> list[Token]:
        """Read one chunk of a prompt or, if all are read, run one round. Returns the tokens committed."""
        while self._waiting and len(self._seating.taken) < self.width:
            request = self._waiting.popleft()
            index = self._seating.best_row(request.prompt_ids)
            self._seating.take(Row(request, index, self._tokenizer, self._target.vocab_size, self._clock))
        rows = list(self._seating.taken)
        for row in rows:
            switch = self._target.traits.rope_switch
            if row.long != (switch is not None and len(row.ids) > switch):
                row.long, row.read = not row.long, 0  # the cached keys were rotated by the other factors
                if not row.completion.token_ids:
                    row.completion.cached_tokens = 0
            if row.unread > 1 + self._target.traits.runner_ups or not row.completion.token_ids:
                return self._read_prompt(row)
        return self._round(rows) if rows else []

    def _read_prompt(self, row: Row) -> list[Token]:
        chunk = row.ids[row.read : row.read + self._target.traits.chunk]
        with self._pacer.reading(len(chunk)):
            if row.read + len(chunk) == len(row.ids):
                return self._commit(row, Draft(), *self._verify([row], [Draft()]))
            self._target.step([Window(row.index, row.read, chunk, 0, row.long)])
        row.read += len(chunk)
        return []

    def _round(self, rows: list[Row]) -> list[Token]:
        drafts = self._pacer.draft(rows, [self._room(row) for row in rows])
        with self._pacer.verifying():
            choices = self._verify(rows, drafts)
            tokens = [self._commit(*outcome) for outcome in zip(rows, drafts, choices, strict=True)]
        for row, draft in zip(rows, drafts, strict=True):
            row.completion.rounds += 1
            row.completion.drafted += len(draft.tokens)
        self._pacer.learn([[token.id for token in block] for block in tokens])
        return [token for block in tokens for token in block]

    def _verify(self, rows: list[Row], drafts: list[Draft]) -> list[Iterator[Choice]]:
        """One step of the target gives its own token at every position of every window."""
        windows = [_window(row, draft) for row, draft in zip(rows, drafts, strict=True)]
        on_device = self._target.traits.device_logits and not any(row.request.processor for row in rows)
        return (device_sampler if on_device else host_sampler).choose(self._target.step(windows), rows, drafts)

    def _commit(self, row: Row, draft: Draft, choices: Iterator[Choice]) -> list[Token]:
        """Commit the target's tokens for as long as they are the drafts, and then one more."""
        tokens = []
        for depth, guess in enumerate([*draft.tokens, None]):
            row.read = len(row.ids)  # slots past this hold rejected drafts, and are overwritten later
            choice = next(choices)
            second = (depth, choice.token) in draft.seconds
            tokens.append(row.commit(choice, draft.origin if choice.token == guess or second else "target"))
            if second and not row.completion.finish_reason:  # the next window reads it again, to store it
                tokens.append(row.commit(next(choices), "target"))
            if row.completion.finish_reason:
                self._seating.leave(row)
            if row.completion.finish_reason or choice.token != guess:
                break
        return tokens

    def _room(self, row: Row) -> int:
        """How many drafts could be of use: the target adds a token of its own."""
        room = min(row.remaining - 1, MAX_DRAFTS, self._target.traits.chunk - row.unread)
        if self._target.traits.rope_switch is not None and not row.long:
            room = min(room, self._target.traits.rope_switch - len(row.ids))
        return room


def _window(row: Row, draft: Draft) -> Window:
    seconds = [(len(row.ids) + depth, token) for depth, token in draft.seconds]
    return Window(
        row.index,
        row.read,
        row.ids[row.read :] + draft.tokens,
        len(draft.tokens) + 1,
        row.long,
        seconds,
        len(draft.tokens),
    )
