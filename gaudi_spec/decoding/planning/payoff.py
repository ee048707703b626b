"""The arithmetic of one round.

A choice of nodes is worth the tokens that it is expected to add, less the tokens that its time would have brought at
the going rate. Maximizing that in every round maximizes tokens a second over the whole run.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from gaudi_spec.decoding.tree import Node, Tree
from gaudi_spec.runners.base import MAX_DRAFTS

HOPELESS = 0.01  # a node with less of a chance is not considered
_MOST_CUTS = 32
_FULL_WINDOWS = (1, 3, 7, 15, 31, 63)  # drafts. A card pads a window to a power of two
# A row that is ahead by this share of the longest rest is e times less likely to end last. Any answer may end early.
_SPREAD = 0.25

Forecast = tuple[int, Sequence[float]]  # a depth, and the chances of the nodes down to it, the best first


class Cut(NamedTuple):
    """The best use of some trees."""

    worth: float
    counts: list[int]  # for each, how many of its best nodes to verify
    floor: float  # a new node would need more of a chance than this to be among them


class Payoff:
    def __init__(self, trees: Sequence[Tree], rate: float, cost: Callable[[Sequence[int]], float]) -> None:
        """`cost` is the target's for windows of these widths, and `rate` the tokens that a unit of it brings."""
        self.rate, self._trees, self._cost = rate, trees, cost
        self._prices: dict[tuple[int, ...], float] = {}

    def cut(self) -> Cut:
        worth, counts, least = self._best([tree.offers() for tree in self._trees])
        price, rows = self._price(counts), len(counts)
        further = min((self._price([count + more for count in counts]) - price) / (more * rows) for more in (1, 4))
        return Cut(worth, counts, max(min(least, further), HOPELESS))

    def of_step(
        self, gains: Mapping[Node, float], acceptance: float, now: Cut, first: float, further: float
    ) -> tuple[float, int]:
        """What a model would add to the round by drafting on from these nodes, and for how many steps that pays.

        `gains` has the chance that it is expected to add below each. `first` and `further` are the costs of its steps.
        A draft shows its confidence, and a poor one is then left out. So it is taken to turn out either sure or
        doubtful, and to be right as often as usual over both.
        """
        worth, cost, sure = 0.0, first, acceptance**2
        outcomes = (sure, 1 / acceptance), (1 - sure, 1 / (1 + acceptance))  # how often, and times its usual chance
        for depth in range(MAX_DRAFTS):
            usual = [gain * acceptance**depth for gain in gains.values()]
            added = sum([share * max(chance * times - now.floor, 0) for chance in usual for share, times in outcomes])
            if added <= self.rate * cost:
                break
            worth, cost = worth + added - self.rate * cost, further
        return worth, depth

    def of_branches(
        self, gains: Mapping[Node, float], acceptance: float, now: Cut, first: float, further: float
    ) -> tuple[float, int]:
        """`of_step` for a model that is told its depth beforehand. Its branch stands in for the rest of its tree."""
        drafted = {root.tree: gain for root, gain in gains.items()}
        offers = {tree: [] if tree in drafted else [node.chance for node in tree.best] for tree in self._trees}
        best, best_depth = 0.0, 0
        for depth in range(MAX_DRAFTS):
            added = {tree: gain * acceptance**depth for tree, gain in drafted.items() if depth < tree.depth}
            if sum(added.values()) <= max(self.rate * further, HOPELESS):
                break
            for tree, chance in added.items():
                offers[tree].append(chance)
            worth = self._best(list(offers.values()))[0] - now.worth - self.rate * (first + depth * further)
            if worth > best:
                best, best_depth = worth, depth + 1
        return best, best_depth

    def of_fixed_trees(
        self, gains: Mapping[Node, float], forecasts: Iterable[Forecast], now: Cut, first: float, further: float
    ) -> tuple[float, int, int]:
        """`of_branches` on a card, and the number of nodes, which all rows share. The shallowest forecast leads."""
        drafted, rows = {root.tree for root in gains}, len(self._trees)
        others = [tree.offers() for tree in self._trees if tree not in drafted]
        rest = cache(lambda count: sum([sum(own[:count]) for own in others]) - self._price([count] * rows))
        best, weight = (-math.inf, 0, 0), sum(gains.values())
        for depth, chances in forecasts:
            counts = {min(count, len(chances)) for count in (depth, *_FULL_WINDOWS)}
            worth, count = max([(weight / chances[0] * sum(chances[:n]) + rest(n), -n) for n in counts])
            if (worth := worth - now.worth - self.rate * (first + (depth - 1) * further)) > best[0]:
                best = worth, depth, -count
            elif depth > best[1] + 1 or best[2] > depth:  # otherwise the next depth may fill a window's padding
                break
        return best if best[0] > 0 else (0.0, 0, 0)

    def _best(self, offers: Sequence[Sequence[float]]) -> tuple[float, list[int], float]:
        """One sort over all rows' chances. Returns the worth, the counts, and the least chance that was chosen."""
        counts = [tree.required for tree in self._trees]
        ranked = [(chance, at) for at, own in enumerate(offers) for chance in own[counts[at] :] if chance > HOPELESS]
        ranked.sort(reverse=True)
        tokens = sum([sum(own[:count]) for own, count in zip(offers, counts, strict=True)])
        best, widest, stride = (
            (tokens - self._price(counts), counts[:], 1.0),
            max(counts),
            len(ranked) // _MOST_CUTS + 1,
        )
        for place, (chance, at) in enumerate(ranked, 1):
            tokens, counts[at] = tokens + chance, counts[at] + 1
            widest = max(widest, counts[at])
            # Where windows are padded, the price jumps as the widest one grows.
            due = place % stride == 0 or place == len(ranked) or counts[ranked[place][1]] == widest
            if due and (worth := tokens - self._price(counts)) > best[0]:
                best = worth, counts[:], chance
        return best

    def _price(self, counts: Sequence[int]) -> float:
        if (key := tuple(counts)) not in self._prices:
            self._prices[key] = self.rate * self._cost([count + 1 for count in counts])
        return self._prices[key]


def weigh_by_lag(remaining: Sequence[int], can_draft: Sequence[bool], alone: float, together: float) -> list[float]:
    """What a token is worth in each row of a batch that no further prompt will join. The mean is 1 at most.

    Such a batch lasts as many rounds as its slowest row needs. A token that another row gains saves only that row's
    position in a later step. One that the slowest row gains saves the step's fixed cost too. `alone` and `together`
    are the costs of a plain step for one row and for all.
    """
    rows = len(remaining)
    position = min(max(together - alone, 0) / max(rows - 1, 1), together / rows)
    fixed = together - rows * position
    # Nothing can end the batch before a row that gets no drafts.
    floor = max((left for left, drafts in zip(remaining, can_draft, strict=True) if not drafts), default=0)
    most = max(remaining)
    odds = [math.exp((left - most) / max(_SPREAD * most, 1)) for left in remaining]
    total = sum(odds)
    return [
        max(rows * (position + fixed * odd / total * (left > floor)) / together, HOPELESS)
        for left, odd in zip(remaining, odds, strict=True)
    ]
