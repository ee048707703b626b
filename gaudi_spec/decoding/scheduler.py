"""Plans each step: who is admitted, where its prefix comes from, and how much is prefilled beside the decoding rows."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple

from gaudi_spec.decoding.constraint import Constraint, Turns
from gaudi_spec.decoding.request import Request, scope_of
from gaudi_spec.decoding.row import Row
from gaudi_spec.prefixes.cache import WORTH_A_STEP, PrefixCache, chunk_end
from gaudi_spec.prefixes.matching import account_of
from gaudi_spec.prefixes.placement import Placement, likely_partings
from gaudi_spec.prefixes.store import PrefixStore
from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Window

_MOST_PREFILLING = 64  # on a CPU, whose step has room for no more. Further prompts cost nothing while they are queued


class Plan(NamedTuple):
    """One step of the target."""

    decoding: list[Row]
    prefill: dict[Row, Window]  # a prompt's last chunk wants logits
    scoring: dict[Row, Window]  # chunks of prompts whose log-probabilities are wanted


class Scheduler:
    def __init__(
        self, target: Runner, make_row: Callable[[Request, int], Row], store: PrefixStore | None = None
    ) -> None:
        self.width = target.rows  # how many rows may be in use
        self.queue: deque[Request] = deque()
        self.rows: list[Row] = []  # in order of admission
        self._target = target
        self._make_row = make_row
        self._prefixes = PrefixCache(target, store)
        self._placement = Placement(target, self._prefixes)
        # Rows that have no prefix yet, each with the row that prefills it for them, if any, and up to which slot.
        self._unstarted: dict[Row, tuple[Row, int] | None] = {}
        self._prefilled_last = False
        self._turns = Turns()
        # A CPU stores a prompt chunk by chunk, so that no step waits for a long copy.
        self._stores_chunks = store is not None and not target.traits.accelerator
        self._unstored: list[Row] = []

    def plan(self, decode_first: bool = False) -> Plan:
        """With `decode_first`, prompts wait for this step if any row is decoding."""
        while self._unstored:
            self._store(self._unstored.pop())
        if self.queue and len(self.rows) < self.width:
            self._admit()
        switch = self._target.traits.rope_switch
        for row in self.rows:
            if switch is not None and not row.long and len(row.ids) > switch:
                row.cached, row.prefilling, row.long = 0, True, True  # its keys were rotated by the other factors
                self._prefixes.claim(row.index, scope_of(row.request, long=True), len(row.request.prompt_ids))
        if self._unstarted:
            self._start_rows()

        decoding = [row for row in self.rows if not row.prefilling]
        prefilling = [row for row in self.rows if row.prefilling and row not in self._unstarted]
        if grammars := {row: own for row in self.rows if (own := _budgeted(row))}:
            indebted = self._turns.indebted(list(grammars.values()))
            others = [[row for row in rows if grammars.get(row) not in indebted] for rows in (decoding, prefilling)]
            decoding, prefilling = others if any(others) else (decoding, prefilling)
        take_turns = decoding and prefilling and not self._target.traits.ragged
        if (take_turns and self._prefilled_last) or (decoding and decode_first):
            prefilling = []
        self._prefilled_last = bool(prefilling)
        plan = Plan([] if take_turns and prefilling else decoding, {}, {})
        for row, chunk in self._chunks(prefilling, len(decoding)) if prefilling else ():
            (plan.scoring if row.unscored else plan.prefill)[row] = chunk
        self._unstored = list(plan.prefill) if self._stores_chunks else []
        return plan

    def release(self, row: Row) -> None:
        """Free the row. What it has read stays in the prefix cache."""
        if row not in self._unstarted:
            self._store(row)
            self._placement.note(row.index, scope_of(row.request), row.request.prompt_ids, row.cached)
        if grammar := _budgeted(row):
            self._turns.end(grammar, account_of(row.request.owner))
        self.rows.remove(row)  # late, so that a release that Ctrl-C has interrupted is made again
        self._unstarted.pop(row, None)

    def _admit(self) -> None:
        count = min(len(self.queue), self.width - len(self.rows))
        if not self._target.traits.accelerator:
            count = min(count, _MOST_PREFILLING - sum(row.prefilling for row in self.rows))
        requests = [self.queue.popleft() for _ in range(count)]
        switch = self._target.traits.rope_switch or math.inf
        prompts = [(scope_of(one, len(one.prompt_ids) > switch), list(one.prompt_ids)) for one in requests]
        indexes = self._placement.place(prompts, taken=[row.index for row in self.rows])
        for request, index, (scope, prompt) in zip(requests, indexes, prompts, strict=True):
            row = self._make_row(request, index)
            row.long = scope.long
            row.checkpoints += likely_partings(scope, prompt)
            self._prefixes.claim(index, scope, len(prompt))
            if grammar := _budgeted(row):
                self._turns.begin(grammar, account_of(request.owner))
            self._unstarted[row] = None
            self.rows.append(row)

    def _start_rows(self) -> None:
        """Give each new row its prefix, unless another row is about to read more of it."""
        waiting = [(row, self._unstarted[row]) for row in self.rows if row in self._unstarted]
        due = [row for row, awaited in waiting if not (awaited and self._is_prefilling(*awaited))]
        started = {row.index: row for row in self.rows if row not in self._unstarted} if due else {}
        for row in started.values():
            self._record(row)
        for row in due:
            if not row.unscored:  # else it needs the logits of every position
                matches = self._prefixes.matches(scope_of(row.request, row.long), row.ids, row.index)
                if awaited := self._leader(row, {started[at]: n for at, n in matches.items() if at in started}):
                    self._unstarted[row] = leader, length = awaited
                    leader.checkpoints.append(length)
                    continue
                row.cached = row.completion.cached_tokens = self._prefixes.restore(row.index, row.ids)
                parting = max([self._prefixes.stored(row.index, row.ids), *matches.values()])
                if row.cached + WORTH_A_STEP <= parting < len(row.ids):
                    row.checkpoints.append(parting)  # where two texts part, a third will
            self._record(row)
            started[row.index] = row
            del self._unstarted[row]

    def _leader(self, row: Row, matches: dict[Row, int]) -> tuple[Row, int] | None:
        """A row whose prefill is worth waiting for, and the length of the prefix that it will give."""
        traits, most = self._target.traits, len(row.ids) - 1
        coming = [(other, min(shared, most)) for other, shared in matches.items() if other.prefilling]
        leader, length = max((pair for pair in coming if pair[1] > pair[0].cached), key=itemgetter(1), default=(row, 0))
        if not (length and traits.copies_prefix):
            return None
        _, at_hand = self._prefixes.find(row.index, row.ids)
        return (leader, length) if length >= at_hand + (1 if traits.ragged else WORTH_A_STEP) else None

    def _is_prefilling(self, leader: Row, length: int) -> bool:
        return leader.cached < length and leader in self.rows

    def _chunks(self, rows: list[Row], decoding: int) -> Iterator[tuple[Row, Window]]:
        """Half of the step goes to the oldest prompt, so that none starves, and the rest to the shortest first."""
        budget = self._budget(len(rows), decoding)
        reserved = min(-(-budget // 2), self._next_chunk(rows[0], budget))
        budget -= reserved
        for row in sorted(rows, key=lambda row: row.uncached):
            budget += reserved if row is rows[0] else 0
            if budget and (size := self._next_chunk(row, budget)):
                budget -= size
                end = row.cached + size
                tokens, wanted = row.ids[row.cached : end], size if row.unscored else int(end == len(row.ids))
                checkpoint = end in self._checkpoints(row)
                yield row, Window(row.index, row.cached, tokens, wanted, row.long, checkpoint=checkpoint)

    def _next_chunk(self, row: Row, budget: int) -> int:
        size = min(row.uncached, budget, self._target.traits.chunk)
        size = min(size, row.unscored, MAX_DRAFTS + 1) if row.unscored else size
        return chunk_end(row.cached, row.cached + size, self._checkpoints(row)) - row.cached

    def _checkpoints(self, row: Row) -> list[int]:
        return row.checkpoints if self._target.traits.checkpoints else []

    def _budget(self, prefilling: int, decoding: int) -> int:
        """The prompt tokens of one step. Decoding rows wait for them, so on a CPU there are fewer while any do."""
        chunk = self._target.traits.chunk
        if self._target.traits.accelerator:
            return chunk if decoding else chunk * prefilling
        return min(max(chunk // 2, 4 * decoding), chunk) if decoding else chunk

    def _store(self, row: Row) -> None:
        self._record(row)
        self._prefixes.save(row.index, row.checkpoints)

    def _record(self, row: Row) -> None:
        self._prefixes.record(row.index, row.ids, row.cached)


def _budgeted(row: Row) -> Constraint | None:
    constraint = row.penalties.constraint
    return constraint if constraint and constraint.budgeted else None
