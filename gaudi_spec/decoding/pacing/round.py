"""One round while it is being drafted: its rows, its prices, and the best draft so far for each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.drafter import Drafter
from gaudi_spec.decoding.pacing.payoff import Offer, Payoff
from gaudi_spec.decoding.pacing.record import Record, RowRecord
from gaudi_spec.decoding.row import Row


class Source:
    """A drafter, and how right it has been."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.rows: dict[Row, RowRecord] = {}
        self.forget()

    def forget(self) -> None:
        # By `Settings.greedy`: sampled text is harder to guess.
        self._records = {greedy: Record(self.drafter.calibration) for greedy in (False, True)}

    def record(self, row: Row) -> Record:
        return self._records[row.greedy]


class Candidate(NamedTuple):
    """A row's draft, with who made it and what it promises."""

    draft: Draft = Draft()
    offer: Offer = Offer()
    source: Source | None = None

    @property
    def prior(self) -> float:
        """The first token's chance by no record, for choices that must be the same in every run."""
        if not (self.source and self.draft.tokens):
            return 0
        calibration = self.source.drafter.calibration
        return calibration.priors[calibration.grade(self.draft.evidence[0])]


@dataclass
class Round:
    rows: Sequence[Row]
    limits: Sequence[int]  # for each row, the most drafts
    weights: Sequence[float]  # for each row, what one of its tokens is worth
    payoff: Payoff
    rate: float  # the going rate, in tokens for each unit of cost
    plain: float  # the cost of a step without drafts
    runner_ups: bool  # whether any could be verified
    closed: bool  # no further prompt will come, so only the time of the whole batch counts
    under_way: bool  # its step has been launched already, so it is too late for drafts
    drafting: bool = False  # a drafter that costs time has run, or would have if it were not too late
    drafted_by: float = 0.0  # when a device is expected to be done with the drafts that it was left to make
    best: list[Candidate] = field(init=False)
    proposals: list[tuple[int, Source, Draft]] = field(default_factory=list)  # all, by place in `rows`, to learn from

    def __post_init__(self) -> None:
        self.best = [Candidate()] * len(self.rows)

    @property
    def offers(self) -> list[Offer]:
        return [candidate.offer for candidate in self.best]

    def rooms(self, drafter: Drafter, places: Sequence[int]) -> dict[int, int]:
        """How many tokens the drafter may propose, for those of these rows where it has any room."""
        limits, rows = self.limits, self.rows
        return {at: room for at in places if limits[at] and (room := min(limits[at], drafter.room(rows[at]))) > 0}

    def enter(self, at: int, source: Source, draft: Draft, room: int) -> Candidate:
        """Note a proposal for learning, and return the part of it that could be verified."""
        if constraint := self.rows[at].penalties.constraint:
            draft = draft.head(constraint.allowed(draft.tokens), draft.runner_ups)
        self.proposals.append((at, source, draft))
        return self.candidate(at, source, draft.head(room, draft.runner_ups))

    def candidate(self, at: int, source: Source, draft: Draft) -> Candidate:
        row = self.rows[at]
        # Under the rejection rule, leaving out a sampled draft for looking unlikely would bias the text.
        required = len(draft.tokens) if row.fixed_length or draft.drawn_from else 0
        trust = source.rows[row].trust
        survival = source.record(row).survival(draft)
        if trust < 1:
            survival = [chance * trust**depth for depth, chance in enumerate(survival, 1)]
        return Candidate(draft, Offer(survival, required, self.weights[at], trust), source)

    def cut(self) -> list[Draft]:
        """The part of each row's best draft that is worth verifying."""
        first = self.best[0]
        if self.runner_ups and first.source and first.draft.runner_ups:
            chances = first.source.record(self.rows[0]).runner_up_chances(first.draft, first.offer.survival)
            return [first.draft.head(*self.payoff.best_branching_cut(first.offer.survival, chances, self.limits[0]))]
        lengths = self.payoff.best_cut(self.offers).lengths
        return [candidate.draft.head(length) for candidate, length in zip(self.best, lengths, strict=True)]
