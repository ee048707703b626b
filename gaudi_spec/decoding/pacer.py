"""Chooses who drafts and how much, from measured time. Zero is a legal answer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from gaudi_spec.decoding.costs import Costs
from gaudi_spec.decoding.draft import Assistant, Draft, Lookup
from gaudi_spec.decoding.payoff import Cut, Offer, Payoff
from gaudi_spec.decoding.record import AssistantRecord, LookupRecord, Record
from gaudi_spec.decoding.row import Row
from gaudi_spec.runners.base import Runner

_PROBE_SHARE = 0.01  # of decoding time, spent on checking whether an idle assistant has become useful
_HORIZON = 100  # an answer is expected to go on for this many tokens, which repay the assistant's backlog
_SURE_MATCH = 4  # at a fixed draft length, a match this long is preferred to the assistant
_MEMORY = 0.97


class Pacer:
    """Each round is `draft`, then the target's step inside `verifying`, then `learn`."""

    def __init__(self, target: Runner, lookup: Lookup, assistant: Assistant | None, clock: Callable[[], float]):
        self._target = target
        self._lookup = lookup
        self._assistant = assistant
        self._clock = clock
        self._costs = Costs(assistant.runner.weight_bytes / target.weight_bytes if assistant else 0)
        self._credit = 0.0  # seconds that probing may spend
        self._rows: Sequence[Row] = ()
        self._proposals: list[tuple[int, Draft]] = []  # all that was proposed this round, by place in `_rows`
        self._size = 0
        self._began = 0.0
        self.forget()

    def forget(self) -> None:
        """Forget what the texts so far have taught, but not what steps cost."""
        # By `Settings.greedy`: sampled text is harder to guess.
        self._lookup_records = {greedy: LookupRecord() for greedy in (False, True)}
        self._assistant_records = {greedy: AssistantRecord() for greedy in (False, True)}
        self._recent_tokens = self._recent_steps = 8.0  # for each row, and in plain steps

    def draft(self, rows: Sequence[Row], rooms: Sequence[int]) -> list[Draft]:
        """The drafts to verify. `rooms` bounds their lengths."""
        self._rows, self._began = rows, self._clock()
        # Drafts are judged against a plain step, so one is timed first, unless a fixed length rules it out.
        can_pace = self._costs.knows(self._plain_size()) or any(row.settings.num_assistant_tokens for row in rows)
        limits = [_limit(row, room, can_pace) for row, room in zip(rows, rooms, strict=True)]
        drafts = [
            self._lookup.propose(row, limit) if limit and self._looks_up(row) else Draft()
            for row, limit in zip(rows, limits, strict=True)
        ]
        self._proposals = list(enumerate(drafts))
        if any(limits):
            payoff = self._payoff()
            if self._assistant:
                self._ask_assistant(self._assistant, drafts, limits, payoff)
            lengths = payoff.best_cut(self._offers(drafts)).lengths
            drafts = [draft.head(length) for draft, length in zip(drafts, lengths, strict=True)]
        self._size = self._target.size([len(draft.tokens) + 1 for draft in drafts])
        return drafts

    def verifying(self) -> AbstractContextManager[None]:
        return self._timing(self._costs.record_step, self._size)

    def reading(self, width: int) -> AbstractContextManager[None]:
        """Surrounds a step that reads a chunk of a prompt."""
        return self._timing(self._costs.record_prompt, self._target.size([width]))

    def learn(self, committed: Sequence[Sequence[int]]) -> None:
        for at, draft in self._proposals:
            self._record(self._rows[at], draft).learn(draft, committed[at])
        seconds = self._clock() - self._began
        self._credit += _PROBE_SHARE * seconds
        if self._costs.unit:
            # The cap keeps one stall, or one long backlog, from passing for the going rate.
            steps = min(seconds / self._costs.unit / self._plain(), 4)
            self._recent_steps = self._recent_steps * _MEMORY + steps
            self._recent_tokens = self._recent_tokens * _MEMORY + sum(map(len, committed)) / len(committed)

    def advice(self) -> str | None:
        """Why the assistant does not pay for the latest rows, if it does not."""
        if not self._rows or all(row.settings.num_assistant_tokens == 0 for row in self._rows):
            return None
        rows, plain = len(self._rows), self._plain()
        right = self._assistant_records[self._rows[0].settings.greedy].acceptance
        step = self._costs.assistant_step(rows, plain) / plain
        verify = {k: self._costs.step(self._target.size([k + 1] * rows)) / plain for k in (1, 2, 3, 5, 7)}
        if max(sum(right**j for j in range(k + 1)) / (k * step + cost) for k, cost in verify.items()) > 1.1:
            return None
        if right < 0.45:
            why = f"it guesses only {right:.0%} of the target's tokens. Try a small model of the target's own family"
        elif step > verify[1] - 1:
            why = f"each of its steps costs {step:.0%} of the target's. Try a smaller assistant"
        else:
            why = (
                f"verifying one draft makes the target's step {verify[1] - 1:.0%} dearer, as the arithmetic units "
                "are busy already. Drafts pay most on a large target and a small batch"
            )
        return f"The assistant is not paying: {why}."

    def _ask_assistant(self, assistant: Assistant, drafts: list[Draft], limits: list[int], payoff: Payoff) -> None:
        """Put the assistant's drafts in the place of lookup's, for the rows where it is asked for or pays."""
        rows, offers = self._rows, self._offers(drafts)
        rooms = {
            at: room
            for at, row in enumerate(rows)
            if limits[at]
            and not self._prefers_lookup(row, drafts[at], offers[at])
            and (room := min(limits[at], assistant.room(row))) > 0
        }
        if not rooms:
            return
        record = self._assistant_records[rows[next(iter(rooms))].settings.greedy]
        fixed = [room for at, room in rooms.items() if _is_fixed(rows[at])]
        steps = required = max(fixed, default=0)

        def outlook(guesses: list[Draft]) -> tuple[Cut, float, int]:
            """The best use of these guesses; the worth of drafting on, and for how many steps."""
            trial = list(offers)
            for at, guess in zip(rooms, guesses, strict=True):
                trial[at] = self._offer(rows[at], guess.head(rooms[at]))
            now = payoff.best_cut(trial)
            return now, *payoff.drafting_on(trial, now, rooms, record)

        def go_on(guesses: list[Draft]) -> bool:
            if len(guesses[0].tokens) < required:
                return True
            now, worth, _ = outlook(guesses)
            return worth > now.worth

        backlog = sum(assistant.backlog(rows[at]) for at in rooms)
        reading = backlog * self._costs.assistant_reading()
        probing = False
        if len(fixed) < len(rooms):
            _, worth, planned = outlook([Draft()] * len(rooms))
            tokens_ahead = min(max(rows[at].remaining for at in rooms), _HORIZON)
            rounds_ahead = max(tokens_ahead * (1 - record.acceptance), 1, tokens_ahead / 4)
            if worth - self._rate() * reading / rounds_ahead > payoff.best_cut(offers).worth:
                # Where confidence is dear to read back, the length is settled now.
                steps = max(steps, planned if assistant.runner.asynchronous else max(rooms.values()))
            elif not steps:
                price = reading + self._costs.assistant_step(len(rooms), self._plain())
                probing = self._credit > price * self._costs.unit
                steps = int(probing)
        if not steps:
            return

        compilations, began = assistant.runner.compilations, self._clock()
        guesses, steps = assistant.propose([rows[at] for at in rooms], steps, go_on)
        seconds = self._clock() - began
        self._credit -= seconds if probing else 0
        if assistant.runner.compilations == compilations:
            self._costs.record_drafting(len(rooms), steps, backlog, seconds, self._plain())
        for at, guess in zip(rooms, guesses, strict=True):
            self._proposals.append((at, guess))
            if guess.tokens and not (probing and drafts[at].tokens):
                drafts[at] = guess.head(rooms[at])

    @contextmanager
    def _timing(self, record: Callable[[int, float], None], size: int) -> Iterator[None]:
        compilations, began = self._target.compilations, self._clock()
        yield
        if self._target.compilations == compilations:
            record(size, self._clock() - began)

    def _prefers_lookup(self, row: Row, match: Draft, offer: Offer) -> bool:
        if _is_fixed(row):  # by no record, so that a run can be repeated
            return bool(match.tokens) and match.evidence[0] >= _SURE_MATCH
        # Text that repeats itself is easy for the assistant too: it misses about half as often there.
        acceptance = (1 + self._assistant_records[row.settings.greedy].acceptance) / 2
        return sum(offer.survival[:3]) > acceptance + acceptance**2 + acceptance**3

    def _looks_up(self, row: Row) -> bool:
        return self._assistant is not None if row.settings.prompt_lookup is None else row.settings.prompt_lookup

    def _offers(self, drafts: Sequence[Draft]) -> list[Offer]:
        return [self._offer(row, draft) for row, draft in zip(self._rows, drafts, strict=True)]

    def _offer(self, row: Row, draft: Draft) -> Offer:
        # Under the rejection rule, leaving out a sampled draft for looking unlikely would bias the text.
        required = len(draft.tokens) if _is_fixed(row) or draft.drawn_from else 0
        return Offer(self._record(row, draft).survival(draft), required)

    def _record(self, row: Row, draft: Draft) -> Record:
        return (self._assistant_records if draft.origin == "assistant" else self._lookup_records)[row.settings.greedy]

    def _payoff(self) -> Payoff:
        rate, size, cost = self._rate(), self._target.size, self._costs.step
        return Payoff(
            verify=lambda lengths: rate * cost(size([length + 1 for length in lengths])),
            assistant_step=rate * self._costs.assistant_step(len(self._rows), self._plain()),
        )

    def _rate(self) -> float:
        """The going rate, in tokens for each unit of cost. Plain decoding is always on offer."""
        return max(self._recent_tokens / self._recent_steps, 1) * len(self._rows) / self._plain()

    def _plain_size(self) -> int:
        return self._target.size([1] * max(len(self._rows), 1))

    def _plain(self) -> float:
        return self._costs.step(self._plain_size())


def _is_fixed(row: Row) -> bool:
    return row.settings.num_assistant_tokens is not None


def _limit(row: Row, room: int, can_pace: bool) -> int:
    if row.settings.num_assistant_tokens is None:
        return room if can_pace else 0
    return min(row.settings.num_assistant_tokens, room)
