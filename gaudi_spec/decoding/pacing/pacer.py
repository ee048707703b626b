"""Chooses who drafts and how much, from measured time. Zero is a legal answer."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from gaudi_spec.decoding.draft import Assistant, Draft, Hint, Lookup
from gaudi_spec.decoding.pacing.advice import Verdict, advise
from gaudi_spec.decoding.pacing.costs import Costs
from gaudi_spec.decoding.pacing.payoff import Cut, Offer, Payoff
from gaudi_spec.decoding.pacing.record import AssistantRecord, LookupRecord, Record, SecondsRecord
from gaudi_spec.decoding.row import Row
from gaudi_spec.runners.base import Runner

_PROBE_SHARE = 0.01  # of decoding time, spent on checking whether an idle assistant has become useful
_HORIZON = 100  # a young answer is expected to go on for this many tokens, which repay the assistant's backlog
_STAKE = 4  # plain steps that may go into the backlog at once, and be lost if the answer then ends
_STAKE_A_TOKEN = 0.25  # and more for each token that the answer is known to have
_REST = 7  # rounds for which an assistant that was not worth asking is not even considered
_TRIAL_STEPS = 3  # the most that an assistant takes in a round until its step has been timed
_BATCH_MARGIN = 0.25  # by how much the drafts of a wide batch must promise to beat plain decoding
_SURE_MATCH = 4  # at a fixed draft length, a match this long is preferred to the assistant
_MOST_HINTS = 3
_MEMORY = 0.97


class Pacer:
    """Each round is `draft`, then the target's step inside `verifying`, then `learn`."""

    def __init__(self, target: Runner, lookup: Lookup, assistant: Assistant | None, clock: Callable[[], float]):
        self._target = target
        self._lookup = lookup
        self._assistant = assistant
        self._clock = clock
        self._costs = Costs(target, assistant.runner if assistant else None)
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
        self._seconds_records = {greedy: SecondsRecord() for greedy in (False, True)}
        self._recent_tokens = self._recent_steps = 8.0  # for each row, and in plain steps
        self._verdicts: Counter[Verdict] = Counter()
        self._verdict: Verdict | None = None  # this round's
        self._resting = 0
        self._credit = 0.0  # seconds that probing may spend

    def draft(self, rows: Sequence[Row], rooms: Sequence[int]) -> list[Draft]:
        """The drafts to verify. `rooms` bounds their lengths."""
        self._resting = max(self._resting - 1, 0) if rows == self._rows else 0
        self._verdict = self._verdict if self._resting else None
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
            if self._assistant and not self._resting:
                self._ask_assistant(self._assistant, drafts, limits, payoff)
            drafts = self._cut(drafts, limits, payoff)
        self._size = self._window_size([draft.size for draft in drafts])
        return drafts

    def verifying(self) -> AbstractContextManager[None]:
        return self._timing(self._costs.record_step, self._size)

    def reading(self, width: int) -> AbstractContextManager[None]:
        """Surrounds a step that reads a chunk of a prompt."""
        return self._timing(self._costs.record_prompt, self._target.size([width]))

    def learn(self, committed: Sequence[Sequence[int]]) -> None:
        for at, draft in self._proposals:
            self._record(self._rows[at], draft).learn(draft, committed[at])
            self._seconds_records[self._rows[at].settings.greedy].learn(draft, committed[at])
        seconds = self._clock() - self._began
        if self._verdict:
            self._verdicts[self._verdict] += 1
            self._credit += _PROBE_SHARE * seconds if self._verdict in ("backlog", "not worth it") else 0
        if self._costs.unit:
            # The cap keeps one stall, or one long backlog, from passing for the going rate.
            steps = min(seconds / self._costs.unit / self._plain(), 4)
            self._recent_steps = self._recent_steps * _MEMORY + steps
            self._recent_tokens = self._recent_tokens * _MEMORY + sum(map(len, committed)) / len(committed)

    def advice(self) -> str | None:
        """Why the assistant does not pay for the latest rows, if it does not."""
        if not self._rows:
            return None
        rows, plain = len(self._rows), self._plain()
        return advise(
            self._verdicts,
            right=self._assistant_records[self._rows[0].settings.greedy].acceptance,
            step=self._costs.assistant_step(rows, plain) / plain,
            verify=lambda drafts: self._costs.step(self._target.size([drafts + 1] * rows)) / plain,
        )

    def _ask_assistant(self, assistant: Assistant, drafts: list[Draft], limits: list[int], payoff: Payoff) -> None:
        """Put the assistant's drafts in the place of lookup's, for the rows where it is asked for or pays."""
        rows, offers = self._rows, self._offers(drafts)
        open_rows = [
            at for at, row in enumerate(rows) if limits[at] and not self._prefers_lookup(row, drafts[at], offers[at])
        ]
        rooms = {at: room for at in open_rows if (room := min(limits[at], assistant.room(rows[at]))) > 0}
        if not rooms:
            self._verdict = "no room" if open_rows else None
            return
        step_cost = self._costs.assistant_step(len(rooms), self._plain())
        record = self._assistant_records[rows[next(iter(rooms))].settings.greedy]
        fixed = [room for at, room in rooms.items() if _is_fixed(rows[at])]
        steps = required = max(fixed, default=0)

        def outlook(guesses: list[Draft]) -> tuple[Cut, float, int]:
            """The best use of these guesses; the worth of drafting on, and for how many steps."""
            trial = list(offers)
            for at, guess in zip(rooms, guesses, strict=True):
                trial[at] = self._offer(rows[at], guess.head(rooms[at]))
            now = payoff.best_cut(trial)
            return now, *payoff.drafting_on(trial, now, rooms, record, self._rate() * step_cost)

        def go_on(guesses: list[Draft]) -> bool:
            if len(guesses[0].tokens) < required:
                return True
            now, worth, _ = outlook(guesses)
            return worth > now.worth

        backlog = sum(assistant.backlog(rows[at]) for at in rooms)
        reading = backlog * self._costs.assistant_reading()
        self._verdict = "drafted"
        if len(fixed) < len(rooms):
            _, worth, planned = outlook([Draft()] * len(rooms))
            gain = worth - payoff.best_cut(offers).worth  # in each round from now on
            tokens_ahead = max(_expected_tokens(rows[at]) for at in rooms)
            rounds_ahead = max(tokens_ahead * max(1 - record.acceptance, 0.25), 1)
            stake = (_STAKE + _STAKE_A_TOKEN * max(_least_tokens(rows[at]) for at in rooms)) * self._plain()
            if reading <= stake and gain * rounds_ahead > self._rate() * reading:
                # Where confidence is dear to read back, the length is settled now.
                most = planned if assistant.runner.traits.device_logits else max(rooms.values())
                steps = max(steps, most if self._costs.knows_assistant() else min(most, _TRIAL_STEPS))
            elif not steps:
                self._verdict = "backlog" if gain > 0.15 * len(rooms) else "not worth it"
                price = (reading + step_cost) * self._costs.unit
                self._credit = min(self._credit, 2 * price)
                if self._credit <= price:
                    outbid = any(offer.survival and offer.survival[0] > record.acceptance / 2 for offer in offers)
                    self._resting = 0 if outbid else _REST + 1
                    return
        probing, steps = not steps, steps or 1

        compilations, began = assistant.runner.compilations, self._clock()
        guesses, steps = assistant.propose([rows[at] for at in rooms], steps, go_on, self._hint(assistant))
        seconds = self._clock() - began
        self._credit -= seconds if probing else 0
        if assistant.runner.compilations == compilations:
            self._costs.record_drafting(len(rooms), steps, backlog, seconds, self._plain())
        for at, guess in zip(rooms, guesses, strict=True):
            self._proposals.append((at, guess))
            if guess.tokens and not (probing and drafts[at].tokens):
                drafts[at] = guess.head(rooms[at], guess.seconds)

    def _hint(self, assistant: Assistant) -> Hint | None:
        """Lookup's guesses at the assistant's next drafts, as many as fit into the idle arithmetic of its step."""
        row = self._rows[0]
        if len(self._rows) > 1 or not (assistant.runner.traits.width_invariant and self._looks_up(row)):
            return None
        spare = min(self._costs.assistant_spare_width(), _MOST_HINTS)

        def hint(drafted: list[int]) -> list[int]:
            match = self._lookup.propose(row, spare, drafted)
            return match.tokens[: int(match.evidence[0])] if match.tokens else []

        return hint

    def _cut(self, drafts: list[Draft], limits: list[int], payoff: Payoff) -> list[Draft]:
        """The part of each draft that is worth verifying. Only a single row has positions to spare for seconds."""
        offers, row = self._offers(drafts), self._rows[0]
        if len(drafts) > 1 or not (drafts[0].seconds and self._target.traits.runner_ups):
            return [draft.head(length) for draft, length in zip(drafts, payoff.best_cut(offers).lengths, strict=True)]
        chances = self._seconds_records[row.settings.greedy].chances(drafts[0], offers[0].survival)
        return [drafts[0].head(*payoff.best_branching_cut(offers[0].survival, chances, limits[0]))]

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
        rate = self._rate()
        return Payoff(lambda lengths: rate * self._costs.step(self._window_size(lengths)))

    def _window_size(self, lengths: Sequence[int]) -> int:
        return self._target.size([row.unread + length for row, length in zip(self._rows, lengths, strict=True)])

    def _rate(self) -> float:
        """The going rate, in tokens for each unit of cost. Plain decoding is always on offer."""
        rows = len(self._rows)
        # Narrow gains in a batch are not real: they go to the easy rows, and the slowest still needs all its rounds.
        least = 1 + _BATCH_MARGIN * (1 - 1 / rows)
        return max(self._recent_tokens / self._recent_steps, least) * rows / self._plain()

    def _plain_size(self) -> int:
        return self._target.size([1] * max(len(self._rows), 1))

    def _plain(self) -> float:
        return self._costs.step(self._plain_size())


def _is_fixed(row: Row) -> bool:
    return row.settings.num_assistant_tokens is not None


def _least_tokens(row: Row) -> int:
    """A length that the whole answer is sure to reach."""
    settings, done = row.settings, len(row.completion.token_ids)
    if settings.stop:
        return done
    return settings.max_new_tokens if settings.ignore_eos else max(done, settings.min_new_tokens)


def _expected_tokens(row: Row) -> int:
    """How much longer the answer is likely to get: one that has gone on for long tends to go on."""
    return min(row.remaining, max(_HORIZON, _least_tokens(row)))


def _limit(row: Row, room: int, can_pace: bool) -> int:
    if row.settings.num_assistant_tokens is None:
        return room if can_pace else 0
    return min(row.settings.num_assistant_tokens, room)
