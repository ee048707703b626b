"""The arithmetic of one round: what a choice of draft lengths is worth.

A choice is worth the tokens that it is expected to add, less the tokens that its time would have brought at the
going rate. Maximizing that in every round maximizes tokens a second over the whole run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gaudi_spec.decoding.pacing.record import AssistantRecord

_HOPELESS = 0.03  # a draft less likely than this to be accepted is not considered
_MOST_CUTS = 16


class Offer(NamedTuple):
    """One row's draft, as the pacer sees it."""

    survival: list[float]  # for each token, the chance that it and all before it are accepted
    required: int = 0  # how many of them must be verified


class Cut(NamedTuple):
    worth: float
    lengths: list[int]


@dataclass(frozen=True)
class Payoff:
    verify: Callable[[Sequence[int]], float]  # the price, in tokens, of verifying drafts of these lengths

    def best_cut(self, offers: Sequence[Offer]) -> Cut:
        """How much of each draft to verify. Costs come in steps, so every width is compared."""
        chances = sorted({p for offer in offers for p in offer.survival if p > _HOPELESS}, reverse=True)
        lengths = [offer.required for offer in offers]
        expected = sum(sum(offer.survival[: offer.required]) for offer in offers)
        best = Cut(expected - self.verify(lengths), lengths[:])
        for threshold in chances[:: len(chances) // _MOST_CUTS + 1]:
            for at, (survival, _) in enumerate(offers):
                while lengths[at] < len(survival) and survival[lengths[at]] >= threshold:
                    expected += survival[lengths[at]]
                    lengths[at] += 1
            if (worth := expected - self.verify(lengths)) > best.worth:
                best = Cut(worth, lengths[:])
        return best

    def best_branching_cut(
        self, survival: list[float], seconds: dict[tuple[int, int], float], room: int
    ) -> tuple[int, list[tuple[int, int]]]:
        """For one row whose drafts compete with seconds for `room` positions: how many drafts, and which seconds."""
        entries = [*((chance, None) for chance in survival), *((chance, second) for second, chance in seconds.items())]
        ranked = sorted(entries, key=lambda entry: -entry[0])[:room]  # at a tie, the draft stays ahead
        (count,) = self.best_cut([Offer([chance for chance, _ in ranked])]).lengths
        chosen = [second for _, second in ranked[:count] if second]
        return count - len(chosen), chosen

    def drafting_on(
        self, offers: Sequence[Offer], now: Cut, rooms: dict[int, int], record: AssistantRecord, step_price: float
    ) -> tuple[float, int]:
        """The worth of letting the assistant draft on for the rows in `rooms`, and the best number of steps."""
        lengths = [len(offer.survival) if at in rooms else now.lengths[at] for at, offer in enumerate(offers)]
        expected = sum(sum(offer.survival[:length]) for offer, length in zip(offers, lengths, strict=True))
        alive = {at: offers[at].survival[-1] if lengths[at] else 1.0 for at in rooms}
        best, steps = (-float("inf"), 0), 0
        while alive := {at: p for at, p in alive.items() if lengths[at] < rooms[at] and p > _HOPELESS}:
            steps += 1
            for at in alive:
                lengths[at] += 1
            reach, price = sum(alive.values()), self.verify(lengths)
            if steps == 1:  # the next draft shows its confidence, and a poor one is then left out
                worth = sum(share * max(expected + reach * p - price, now.worth) for share, p in record.outcomes)
            else:
                worth = expected + reach * record.acceptance - price
            best = max(best, (worth - steps * step_price, steps))
            expected += reach * record.acceptance
            alive = {at: p * record.acceptance for at, p in alive.items()}
        return best
