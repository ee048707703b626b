"""Chooses who drafts and how much, from measured time. Zero is a legal answer.

In each round the free drafters all propose, and each row keeps the most promising draft. The drafters that cost time
then bid to improve on that, and the best bid is run. Last, each draft is cut to the length that is worth verifying.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.drafter import Budget, Drafter
from gaudi_spec.decoding.pacing.advice import advise
from gaudi_spec.decoding.pacing.bidder import Bidder
from gaudi_spec.decoding.pacing.costs import Costs
from gaudi_spec.decoding.pacing.lag import weigh_by_lag
from gaudi_spec.decoding.pacing.payoff import Payoff
from gaudi_spec.decoding.pacing.record import Outcome, Record, RowRecord
from gaudi_spec.decoding.pacing.round import Candidate, Round, Source
from gaudi_spec.decoding.row import Row
from gaudi_spec.runners.base import Runner, Window

_BATCH_MARGIN = 0.25  # by how much the drafts of a wide batch must promise to beat plain decoding
_PIPELINED = 0.95  # the cost of a plain step that a device launches ahead, beside one that waits for the host
_FREE_ON_A_CARD = 64  # positions whose arithmetic hides behind reading the weights
_MEMORY = 0.97


class Pacer:
    """Each step is `draft`, then the target's step inside `timing`, then `learn`."""

    def __init__(self, target: Runner, drafters: Sequence[Drafter], clock: Callable[[], float]) -> None:
        self._target = target
        self._clock = clock
        self._costs = Costs(_FREE_ON_A_CARD if target.traits.accelerator else 0)
        self._sources = [Source(drafter) for drafter in drafters]
        self._bidders = [
            Bidder(source, runner, target, self._costs, clock)
            for source in self._sources
            if (runner := source.drafter.runner)
        ]
        self._rows: Sequence[Row] = ()  # of the latest round
        self._round: Round | None = None
        self.stays_plain = False  # this round has no drafts and none were wanted, so a device may run ahead
        self._beside = self._pipelined = False
        self._began = 0.0
        self.forget()

    def forget(self) -> None:
        """Forget what the texts so far have taught, but not what steps cost."""
        for source in self._sources:
            source.forget()
        for bidder in self._bidders:
            bidder.forget()
        self._recent_tokens = self._recent_steps = 8.0  # for each row, and in plain steps

    def begin(self, row: Row) -> None:
        for source in self._sources:
            source.drafter.begin(row)
            source.rows[row] = RowRecord()

    def end(self, row: Row) -> None:
        for source in self._sources:
            source.drafter.end(row)
            del source.rows[row]

    def draft(
        self, rows: Sequence[Row], rooms: Sequence[int], closed: bool, beside: bool, under_way: bool
    ) -> list[Draft]:
        """The drafts to verify, at most `rooms` long.

        `closed` says that no further prompt will come, and `beside` that the step also prefills a chunk. A step that
        is `under_way` takes no drafts, but if any are wanted it is the last such step.
        """
        self._round, self._beside, self._began = None, beside, self._clock()
        self._pipelined = under_way and bool(rows)
        if rows and rows != self._rows:
            self._rows = rows
            for bidder in self._bidders:
                bidder.wake()
        # Drafts are judged against a plain step, so one is timed first, unless a fixed length rules it out. Beside a
        # chunk the arithmetic units are busy already, and drafts would only delay that prompt.
        paced = not beside and (
            self._costs.knows(self._size(len(rows))) or any(row.settings.num_assistant_tokens for row in rows)
        )
        limits = [_limit(row, room, paced) for row, room in zip(rows, rooms, strict=True)]
        drafts, wanted = [Draft()] * len(rows), not (paced or all(row.fixed_length for row in rows))
        if any(limits):
            self._round = now = self._open_round(rows, limits, closed)
            for source in self._sources:
                if not source.drafter.runner:
                    _ask_free(source, now)
            self._ask_bidders(now)
            drafts = now.cut()
            fixed = any(row.settings.num_assistant_tokens for row in rows)
            wanted = fixed or now.drafting or any(draft.tokens for draft in drafts)
        self.stays_plain = bool(self._target.queue) and not wanted
        return [Draft()] * len(rows) if under_way else drafts

    @contextmanager
    def timing(self, windows: Sequence[Window], run_ahead: bool) -> Iterator[None]:
        """A step that overlaps another round has no time of its own."""
        compilations, began = (
            self._target.compilations,
            max(self._clock(), self._round.drafted_by if self._round else 0),
        )
        self._pipelined |= run_ahead
        yield
        if self._target.compilations == compilations and not self._pipelined:
            size = self._target.size([len(window.tokens) + len(window.runner_ups) for window in windows])
            (self._costs.record_prefill if self._beside else self._costs.record_step)(size, self._clock() - began)

    def learn(self, committed: Sequence[Sequence[int]]) -> None:
        """`committed` has each row's new tokens."""
        now, self._round = self._round, None
        outcomes: dict[Record, list[Outcome]] = {}
        for at, source, draft in now.proposals if now else ():
            row = self._rows[at]
            draft.settle()
            outcomes.setdefault(source.record(row), []).append((draft, committed[at], source.rows[row]))
        for record, own in outcomes.items():
            record.learn(own)
        if self._beside:
            return
        seconds = self._clock() - self._began
        if self._pipelined:
            seconds = _PIPELINED * self._plain(len(committed)) * self._costs.unit
        for bidder in self._bidders if now else ():
            bidder.close_round(seconds)
        if self._costs.unit:
            # Clip a round at 4 steps, so that an outlier does not distort the average.
            steps = min(seconds / self._costs.unit / self._plain(len(committed)), 4)
            weights = now.weights if now else [1.0] * len(committed)
            drafts = sum(weight * (len(tokens) - 1) for weight, tokens in zip(weights, committed, strict=True))
            self._recent_steps = self._recent_steps * _MEMORY + steps
            self._recent_tokens = self._recent_tokens * _MEMORY + 1 + drafts / len(committed)

    def advice(self) -> str | None:
        """Why no drafter that costs time pays for the latest rows, if none does."""
        rows, plain = len(self._rows), self._plain(len(self._rows))
        reasons = [
            advise(
                bidder.verdicts,
                right=bidder.source.record(self._rows[0]).acceptance,
                step=bidder.costs.step(rows, plain) / plain,
                verify=lambda drafts: self._costs.step(self._target.size([drafts + 1] * rows)) / plain,
                blocks=bidder.source.drafter.drafts_blocks,
            )
            for bidder in (self._bidders if rows else ())
        ]
        return reasons[0] if reasons and all(reasons) else None

    def _open_round(self, rows: Sequence[Row], limits: list[int], closed: bool) -> Round:
        count, plain = len(rows), self._plain(len(rows))
        # Plain decoding is always on offer. A batch's costs are known less well, so its drafts must promise more.
        rate = max(self._recent_tokens / self._recent_steps, 1 + _BATCH_MARGIN * (1 - 1 / count)) * count / plain
        uncached = [row.uncached for row in rows]

        def verify(lengths: Sequence[int]) -> float:
            price = rate * self._costs.step(self._target.size([a + b for a, b in zip(uncached, lengths, strict=True)]))
            return _PIPELINED * price if self._target.queue and not any(lengths) else price

        weights = [1.0] * count
        if closed and count > 1:
            weights = weigh_by_lag([row.remaining for row in rows], list(map(bool, limits)), self._alone(count), plain)
        # Runner-ups are verified only at batch size 1, and never at a fixed length.
        runner_ups = count == 1 and self._target.traits.runner_ups and not rows[0].fixed_length
        return Round(rows, limits, weights, Payoff(verify), rate, plain, runner_ups, closed, self._pipelined)

    def _ask_bidders(self, now: Round) -> None:
        bids = {bidder: bid for bidder in self._bidders if (bid := bidder.bid(now))}
        paying = [bidder for bidder, bid in bids.items() if bid.length]
        winner = max(paying, key=lambda bidder: (bids[bidder].required, bids[bidder].gain), default=None)
        if winner:
            winner.draft(now, bids.pop(winner))
        for bidder, bid in bids.items():
            bidder.idle(now, bid)

    def _alone(self, rows: int) -> float:
        """A plain step for one row. Until one is timed, it follows from what a further position costs this batch."""
        if self._costs.knows(self._size(1)) or self._size(1) == self._size(rows):
            return self._plain(1)
        position = (self._costs.step(self._target.size([2] * rows)) - self._plain(rows)) / rows
        return self._plain(rows) - (rows - 1) * position

    def _size(self, rows: int) -> int:
        return self._target.size([1] * max(rows, 1))

    def _plain(self, rows: int) -> float:
        return self._costs.step(self._size(rows))


def _ask_free(source: Source, now: Round) -> None:
    rooms = now.rooms(source.drafter, range(len(now.rows)))
    drafts = (
        source.drafter.propose([now.rows[at] for at in rooms], Budget(list(rooms.values()))).drafts if rooms else []
    )
    for at, draft in zip(rooms, drafts, strict=True):
        if draft.tokens:
            rivals = now.best[at], now.enter(at, source, draft, rooms[at])
            now.best[at] = max(rivals, key=_prior if now.rows[at].fixed_length else _expected_tokens)


def _prior(candidate: Candidate) -> float:
    return candidate.prior


def _expected_tokens(candidate: Candidate) -> float:
    return sum(candidate.offer.survival)


def _limit(row: Row, room: int, paced: bool) -> int:
    if row.settings.num_assistant_tokens is None:
        return room if paced else 0
    return min(row.settings.num_assistant_tokens, room)
