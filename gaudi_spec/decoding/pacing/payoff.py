"""The arithmetic of one round: what a choice of draft lengths is worth.

A choice is worth the tokens that it is expected to add, less the tokens that its time would have brought at the
going rate. Maximizing that in every round maximizes tokens a second over the whole run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gaudi_spec.decoding.draft import RunnerUp
from gaudi_spec.decoding.pacing.record import Record

_HOPELESS = 0.03  # a draft that is worth fewer tokens than this is not considered
_MOST_CUTS = 16


class Offer(NamedTuple):
    """One row's draft, as the pacer sees it."""

    survival: Sequence[float] = ()  # for each token, the chance that it and all before it are accepted
    required: int = 0  # how many of them must be verified
    weight: float = 1.0  # what one of this row's tokens is worth, beside the other rows'
    trust: float = 1.0  # scales the chance of each further token, in a text that has been hard to guess

    def worth(self, length: int) -> float:
        return self.weight * sum(self.survival[:length])


class Cut(NamedTuple):
    worth: float
    lengths: list[int]


@dataclass(frozen=True)
class Payoff:
    verify: Callable[[Sequence[int]], float]  # the price, in tokens, of verifying drafts of these lengths

    def best_cut(self, offers: Sequence[Offer]) -> Cut:
        """How much of each draft to verify. Costs rise in steps, so every width is compared."""
        lengths = [offer.required for offer in offers]
        expected = sum([offer.worth(offer.required) for offer in offers if offer.required])
        best = Cut(expected - self.verify(lengths), lengths[:])
        if all(offer.required == len(offer.survival) for offer in offers):
            return best
        values = [[offer.weight * chance for chance in offer.survival] for offer in offers]
        thresholds = sorted({value for row in values for value in row if value > _HOPELESS}, reverse=True)
        for threshold in thresholds[:: len(thresholds) // _MOST_CUTS + 1]:
            for at, row in enumerate(values):
                while lengths[at] < len(row) and row[lengths[at]] >= threshold:
                    expected += row[lengths[at]]
                    lengths[at] += 1
            if (worth := expected - self.verify(lengths)) > best.worth:
                best = Cut(worth, lengths[:])
        return best

    def best_branching_cut(
        self, survival: Sequence[float], runner_ups: Mapping[RunnerUp, float], room: int
    ) -> tuple[int, list[RunnerUp]]:
        """For one row whose drafts compete with runner-ups for `room` positions: how many, and which of those."""
        entries = [*((chance, None) for chance in survival), *((chance, one) for one, chance in runner_ups.items())]
        ranked = sorted(entries, key=lambda entry: -entry[0])[:room]  # at a tie, the draft stays ahead
        (count,) = self.best_cut([Offer([chance for chance, _ in ranked])]).lengths
        chosen = [runner_up for _, runner_up in ranked[:count] if runner_up]
        return count - len(chosen), chosen

    def next_draft_pays(self, offer: Offer, acceptance: float, step_price: float) -> bool | None:
        """For one row, where that is clear at a glance. None if it takes `drafting_on` to tell."""
        length = len(offer.survival)
        margin = offer.weight * offer.trust * offer.survival[-1] * acceptance - step_price
        if margin <= 0:
            return False
        return margin > self.verify([length + 1]) - self.verify([length]) or None

    def drafting_on(
        self, offers: Sequence[Offer], now: Cut, rooms: Mapping[int, int], record: Record, step_price: float
    ) -> tuple[float, int]:
        """The worth of letting a drafter draft on for the rows in `rooms`, and the best number of steps."""
        lengths = [len(offer.survival) if at in rooms else now.lengths[at] for at, offer in enumerate(offers)]
        expected = sum(offer.worth(length) for offer, length in zip(offers, lengths, strict=True))
        # What each row's next token is worth if it is right.
        alive = {at: offers[at].weight * offers[at].trust * [1, *offers[at].survival][-1] for at in rooms}
        best, steps = (-float("inf"), 0), 0
        while alive := {at: value for at, value in alive.items() if lengths[at] < rooms[at] and value > _HOPELESS}:
            steps += 1
            for at in alive:
                lengths[at] += 1
            reach, price = sum(alive.values()), self.verify(lengths)
            if steps == 1:  # the next draft shows its evidence, and a poor one is then left out
                worth = sum(share * max(expected + reach * p - price, now.worth) for share, p in record.outcomes)
            else:
                worth = expected + reach * record.acceptance - price
            best = max(best, (worth - steps * step_price, steps))
            expected += reach * record.acceptance
            if reach * record.acceptance <= step_price:  # later steps bring less, and verifying gets no cheaper
                break
            alive = {at: value * record.acceptance * offers[at].trust for at, value in alive.items()}
        return best
