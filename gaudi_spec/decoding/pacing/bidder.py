"""Decides, for one drafter that costs time, whether to run it in this round: to draft, to probe, or not at all."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.drafter import Budget
from gaudi_spec.decoding.pacing.advice import Verdict
from gaudi_spec.decoding.pacing.costs import Costs
from gaudi_spec.decoding.pacing.drafter_costs import DrafterCosts
from gaudi_spec.decoding.pacing.payoff import Cut, Offer
from gaudi_spec.decoding.pacing.round import Round, Source
from gaudi_spec.decoding.row import Row
from gaudi_spec.runners.base import Runner

_PROBE_SHARE = 0.01  # of decoding time, spent on checking whether an idle drafter has become useful
_HORIZON = 100  # a young answer is expected to go on for this many tokens, which repay the drafter's catch-up prefill
_STAKE = 4  # the most time, in plain steps, to risk on that prefill
_STAKE_A_TOKEN = 0.25  # and more for each token that the answer is known to have
_EXCERPT_STAKE, _EXCERPT_SAVING = 0.4, 0.4  # shares of the stake, and of what drafting will save, to spend on reading
_LIKELY = 0.6  # a drafter that takes hints is expected to go on from the part of a free draft that has this chance
_RECENT = 0.05  # the latest run's weight in the average of drafts a step
_REST = 7  # rounds for which a drafter that was not worth asking is not even considered
_TRIAL_STEPS = 3  # the most that it takes in a round until its step has been timed
_FIRST_TIMED, _TIMED_EVERY = 4, 32  # runs on a device after which the host waits for the drafts, to time them
_SURE = 0.6  # at a fixed draft length, a free draft whose first token has this prior is kept


class Bid(NamedTuple):
    rooms: Mapping[int, int]  # by place among the round's rows
    backlog: int  # tokens to prefill first
    gain: float  # in tokens, for each round from now on
    length: int  # the most tokens to draft; 0 if drafting does not pay
    required: int  # the least, for rows with a fixed draft length


class Bidder:
    def __init__(self, source: Source, runner: Runner, target: Runner, costs: Costs, clock: Callable[[], float]):
        self.source = source
        self.costs = DrafterCosts(costs, target, runner, source.drafter.prefill_share)
        self._runner = runner
        self._target, self._target_costs = target, costs
        self._runs = 0
        self._clock = clock
        self.forget()

    def forget(self) -> None:
        self.verdicts: Counter[Verdict] = Counter()
        self._verdict: Verdict | None = None  # this round's
        self._resting = 0  # rounds
        self._credit = 0.0  # seconds that probing may spend
        self._drafts_a_step = 1.0

    def wake(self) -> None:
        self._resting = 0

    def bid(self, now: Round) -> Bid | None:
        """What it could add to the round's drafts so far. None if it rests, or has no row to draft for."""
        self._resting = max(self._resting - 1, 0)
        if self._resting:
            return None
        sure = self._sure_part(now)
        places = [at for at in range(len(now.rows)) if now.limits[at] and (sure or not self._is_outbid(now, at))]
        rooms = now.rooms(self.source.drafter, places)
        if not rooms:
            self._verdict = "no room" if places else None
            return None
        rooms = self._best_rows(now, rooms)
        required = max((room for at, room in rooms.items() if now.rows[at].fixed_length), default=0)
        if all(now.rows[at].fixed_length for at in rooms):
            return Bid(rooms, self._backlog(now, rooms), 0, required, required)

        _, worth, steps = self._outlook(now, rooms, [Draft()] * len(rooms))
        rival = now.payoff.best_cut(now.offers)
        if sure:
            record = self.source.record(now.rows[0])
            worth = max(worth, now.payoff.drafting_on([sure], rival, rooms, record, self._price(now, 1))[0])
            if worth <= rival.worth:
                return None
        gain = worth - rival.worth
        rows = [now.rows[at] for at in rooms]
        stake, saving = self._stake(now, rows), self._saving(now, rows, gain)
        allowance = int(min(_EXCERPT_STAKE * stake, _EXCERPT_SAVING * saving) / max(self.costs.prefill(), 1e-9))
        for row in rows:
            if not row.fixed_length:
                self.source.drafter.allow(row, allowance)
        backlog = self._backlog(now, rooms)
        if (prefill := backlog * self.costs.prefill()) > stake or prefill >= saving:
            return Bid(rooms, backlog, gain, required, required)
        # Where evidence is dear to read back, the length is settled now.
        length = steps if self._runner.queue else max(rooms.values())
        return Bid(
            rooms, backlog, gain, max(length if self.costs.measured else min(length, _TRIAL_STEPS), required), required
        )

    def draft(self, now: Round, bid: Bid) -> None:
        """The bid has won."""
        self._verdict = "drafted"
        self._run(now, bid, replace=True)

    def idle(self, now: Round, bid: Bid) -> None:
        """The bid has lost, or does not pay. Draft one token all the same if the time set aside for probes allows."""
        self._verdict = "backlog" if not bid.length and bid.gain > 0.15 * len(bid.rooms) else "not worth it"
        cost = bid.backlog * self.costs.prefill() + self.costs.step(len(bid.rooms), now.plain)
        price = cost * self._target_costs.unit
        self._credit = min(self._credit, 2 * price)
        if self._credit > price:
            self._credit -= self._run(now, bid._replace(length=1, required=0), replace=False)
            return
        # Another drafter's good run may end at any moment, and so is no reason to rest.
        acceptance = self.source.record(now.rows[next(iter(bid.rooms))]).acceptance
        outbid = any(offer.survival and offer.survival[0] > acceptance / 2 for offer in now.offers)
        self._resting = 0 if outbid else _REST + 1

    def close_round(self, seconds: float) -> None:
        if self._verdict:
            self.verdicts[self._verdict] += 1
            share = _PROBE_SHARE / (2 if self._target.queue else 1)  # a probe also leaves a card idle for as long again
            self._credit += share * seconds if self._verdict in ("backlog", "not worth it") else 0
        self._verdict = self._verdict if self._resting else None

    def _run(self, now: Round, bid: Bid, replace: bool) -> float:
        """Propose, and return the seconds that it took. Without `replace`, only rows that have no draft take these."""
        now.drafting, began = True, self._clock()
        if not now.under_way and (bid := self._defer_long_backlogs(now, bid)).rooms:
            self._propose(now, bid, replace)
        return self._clock() - began

    def _defer_long_backlogs(self, now: Round, bid: Bid) -> Bid:
        """They are prefilled a chunk in each round, so that the other rows do not wait for a whole prompt."""
        if len(now.rows) == 1 or now.closed:
            return bid
        drafter, rows = self.source.drafter, {at: now.rows[at] for at in bid.rooms}
        # Under the rejection rule, a seed repeats only if every round has its drafts.
        patient = [row for row in rows.values() if not (row.fixed_length and row.uses_rejection)]
        if not (behind := drafter.prefill(patient, self.costs.chunk)):
            return bid
        rooms = {at: room for at, room in bid.rooms.items() if rows[at] not in behind}
        return bid._replace(rooms=rooms, backlog=sum(drafter.backlog(rows[at]) for at in rooms))

    def _propose(self, now: Round, bid: Bid, replace: bool) -> None:
        rooms, runner = bid.rooms, self._runner
        alone = len(now.rows) == 1 and not self.source.drafter.drafts_blocks
        acceptance, price = self.source.record(now.rows[0]).acceptance, self._price(now, 1)

        def go_on(drafts: list[Draft]) -> bool:
            if len(drafts[0].tokens) < bid.required:
                return True
            if alone:
                offer = now.candidate(0, self.source, drafts[0]).offer
                if (plain_case := now.payoff.next_draft_pays(offer, acceptance, price)) is not None:
                    return plain_case
            cut, worth, _ = self._outlook(now, rooms, drafts)
            return worth > cut.worth

        lengths = [min(room, bid.length) for room in rooms.values()]
        budget = Budget(lengths, go_on, self.costs.spare_width(), now.runner_ups)
        compilations, began = runner.compilations, self._clock()
        drafts, steps = self.source.drafter.propose([now.rows[at] for at in rooms], budget)
        self._runs += 1
        if alone and self.source.drafter.takes_hints:
            self._drafts_a_step += _RECENT * (len(drafts[0].tokens) / steps - self._drafts_a_step)
        due = (
            self._runs <= _FIRST_TIMED
            or not self._runs % _TIMED_EVERY
            or self.costs.is_prefill(len(rooms), bid.backlog)
        )
        if due or not (replace and self._target.queue):
            for draft in drafts:
                draft.settle()
        seconds = self._clock() - began
        if any(draft.unread for draft in drafts):
            now.drafted_by = began + steps * self.costs.step(len(rooms), now.plain) * self._target_costs.unit
        elif runner.compilations == compilations:
            self.costs.record(len(rooms), steps, bid.backlog, seconds, now.plain)
        for at, draft in zip(rooms, drafts, strict=True):
            candidate = now.enter(at, self.source, draft, rooms[at])
            if candidate.draft.tokens and (replace or not now.best[at].draft.tokens):
                now.best[at] = candidate

    def _outlook(self, now: Round, rooms: Mapping[int, int], drafts: list[Draft]) -> tuple[Cut, float, int]:
        """The best use of these drafts; the worth of drafting on, and for how many tokens."""
        offers = now.offers
        for at, draft in zip(rooms, drafts, strict=True):
            offers[at] = now.candidate(at, self.source, draft.head(rooms[at])).offer
        cut, record = now.payoff.best_cut(offers), self.source.record(now.rows[next(iter(rooms))])
        price = self._price(now, len(rooms))
        if not self.source.drafter.drafts_blocks:
            return cut, *now.payoff.drafting_on(offers, cut, rooms, record, price)
        worth, length = now.payoff.drafting_on(offers, cut, rooms, record, 0)
        return cut, worth - (0 if any(draft.tokens for draft in drafts) else price), length

    def _price(self, now: Round, rows: int) -> float:
        """Of a draft for each of these rows, or of a block. With hints, a step gives more than one."""
        return now.rate * self.costs.step(rows, now.plain) / (self._drafts_a_step if len(now.rows) == 1 else 1)

    def _best_rows(self, now: Round, rooms: dict[int, int]) -> dict[int, int]:
        """Leave out the rows where a draft is not worth its position in the window, unless that is all of them."""
        if len(now.rows) == 1:
            return rooms
        position = (now.payoff.verify([1] * len(now.rows)) - now.payoff.verify([0] * len(now.rows))) / len(now.rows)

        def pays(at: int) -> bool:
            row = now.rows[at]
            worth = now.weights[at] * self.source.rows[row].trust * self.source.record(row).acceptance
            return row.fixed_length or worth > position

        return {at: room for at, room in rooms.items() if pays(at)} or rooms

    def _sure_part(self, now: Round) -> Offer | None:
        """The start of a single row's free draft, if this drafter could go on from it."""
        offer = now.best[0].offer
        if len(now.rows) > 1 or now.rows[0].fixed_length or not (offer.survival and self.source.drafter.takes_hints):
            return None
        sure = [chance for chance in offer.survival if chance > _LIKELY]
        return offer._replace(survival=sure) if sure else None

    def _is_outbid(self, now: Round, at: int) -> bool:
        """Whether the draft that the row has already is better than this drafter's is likely to be."""
        row, rival = now.rows[at], now.best[at]
        if row.fixed_length:
            return rival.prior >= _SURE
        # Text that a free drafter finds easy is easy for this one too: it misses about half as often there.
        acceptance = (1 + self.source.record(row).acceptance) / 2
        return sum(rival.offer.survival[:3]) > acceptance + acceptance**2 + acceptance**3

    def _backlog(self, now: Round, rooms: Mapping[int, int]) -> int:
        return sum(self.source.drafter.backlog(now.rows[at]) for at in rooms)

    def _stake(self, now: Round, rows: Sequence[Row]) -> float:
        return (_STAKE + _STAKE_A_TOKEN * max(map(_least_tokens, rows))) * now.plain

    def _saving(self, now: Round, rows: Sequence[Row], gain: float) -> float:
        """The time that drafting will save until the answers end."""
        rounds_ahead = max(map(_expected_tokens, rows)) * max(1 - self.source.record(rows[0]).acceptance, 0.25)
        return max(gain, 0) * max(rounds_ahead, 1) / now.rate


def _least_tokens(row: Row) -> int:
    """A length that the whole answer is sure to reach."""
    settings, done = row.settings, len(row.completion.token_ids)
    if settings.stop:
        return done
    return settings.max_new_tokens if settings.ignore_eos else max(done, settings.min_new_tokens)


def _expected_tokens(row: Row) -> int:
    """How much longer the answer is likely to get: one that has gone on for long tends to go on."""
    return min(row.remaining, max(_HORIZON, _least_tokens(row)))
