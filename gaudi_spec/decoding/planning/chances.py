"""How likely a node is, learned by counting how often nodes with the same evidence were right."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from weakref import WeakKeyDictionary

from gaudi_spec.decoding.drafter import Drafter, ModelDrafter
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.tree import Node, Tree

_GRADES = 10  # of confidence; narrower towards 0, where most nodes are
_CERTAIN = 0.97  # a grade of its own begins here, since a long branch multiplies every small doubt
_LEAST, _MOST = 1e-3, 0.999  # odds
_USUAL_ACCEPTANCE = 0.7
_BAD_LUCK = 0.7  # a row that gets this share of the hits promised is taken for one like the others


class Count:
    """Hits over tries, of which the old ones fade."""

    __slots__ = ("hits", "tries")

    def __init__(self) -> None:
        self.hits = self.tries = 0.0

    def add(self, hits: float, tries: float, memory: float) -> None:
        self.hits, self.tries = self.hits * memory + hits, self.tries * memory + tries

    def share(self, prior: float, weight: float) -> float:
        """The prior counts as `weight` tries."""
        return (self.hits + weight * prior) / (self.tries + weight)


class Chances:
    """For greedy rows or for sampled ones, which are harder to guess."""

    def __init__(self) -> None:
        self._by_evidence: defaultdict[Hashable, Count] = defaultdict(Count)
        self._first_choices: defaultdict[Drafter, Count] = defaultdict(Count)
        # Hits over those promised. A drafter that fails at one grade is likely to at all, and so is a text.
        self._by_drafter: defaultdict[Drafter, Count] = defaultdict(Count)
        self._trust: dict[Drafter, float] = {}
        self._by_row: WeakKeyDictionary[Row, Count] = WeakKeyDictionary()

    def acceptance(self, drafter: ModelDrafter) -> float:
        """How often its first choice has been right lately."""
        return self._first_choices[drafter].share(_USUAL_ACCEPTANCE, 1.5)

    def doubt(self, drafter: ModelDrafter) -> float:
        """How far off its `acceptance` may be by luck: two standard errors."""
        return float(max(self._first_choices[drafter].tries, 1) ** -0.5)

    def ease(self, row: Row) -> float:
        """From 0 for a text that cannot be guessed, to 1."""
        return min(count.share(1, 1.5) / _BAD_LUCK, 1) if (count := self._by_row.get(row)) else 1

    def weigh(self, tree: Tree) -> None:
        """Give odds to the nodes that have new evidence, and rank the tree anew."""
        if not tree.changed:
            return
        ease = self.ease(tree.row)
        for parent in tree.changed:
            possible = [child for child in parent.children.values() if child.odds or _is_possible(child)]
            for child, odds in zip(possible, self._odds_of(possible, _models(parent)), strict=True):
                child.odds = min(max(odds * ease, _LEAST), _MOST)
        tree.changed.clear()
        tree.rank()

    def learn(self, tree: Tree, committed: Sequence[int], rows: int = 1) -> None:
        """The committed tokens judge the nodes along them, verified or not.

        A model has drafted for `rows`, which together count as one. Otherwise the last few would drown out the rest.
        """
        memory = 0.98 ** (1 / rows)
        if tree.unread and (hits := tree.unread.first_choices(committed)):
            model, tries = tree.unread.drafter, len(hits)
            self._by_row.setdefault(tree.row, Count()).add(sum(hits), tries * self.acceptance(model), 0.97**tries)
            self._first_choices[model].add(sum(hits) / rows, tries / rows, memory**tries)
        node: Node | None = tree.root
        for token in committed:
            if not (node and node.children):
                break
            right, children, models = node.children.get(token), list(node.children.values()), _models(node)
            self._by_row.setdefault(tree.row, Count()).add(bool(right), sum(self._odds_of(children, models)), 0.97)
            for drafter in node.opened:
                if own := node.proposed_by(drafter):
                    self._by_drafter[drafter].add(right in own, sum(own.values()), 0.95)
                    self._trust[drafter] = min(self._by_drafter[drafter].share(1, 1.5), 1)
                    self._first_choices[drafter].add((max(own, key=own.__getitem__) is right) / rows, 1 / rows, memory)
            for child in children:
                self._by_evidence[_kind(child.evidence, models)].add(child is right, 1, 0.995)
                # What the free drafters alone would have said decides whether a model is asked at all.
                if models and (free := {one: sure for one, sure in child.evidence.items() if one not in models}):
                    self._by_evidence[_kind(free, ())].add(child is right, 1, 0.995)
            node = right

    def _odds_of(self, siblings: Sequence[Node], models: tuple[Drafter, ...]) -> list[float]:
        """Only one can be right. Where together they promise more than that, a sure one gives way the least."""
        odds = [self._odds(node.evidence, models) for node in siblings]
        if sum(odds) <= 1:
            return odds
        ratios = [own / (1 + _LEAST - own) for own in odds]
        total = sum(ratios)
        return [ratio / total for ratio in ratios]

    def _odds(self, evidence: Mapping[Drafter, float], models: tuple[Drafter, ...]) -> float:
        """Until evidence of its kind has been counted, one drafter's word counts in full, and the others' a little.

        That one is a model if any has been asked, even where it has passed the token over, since it knows the most.
        """
        lead, doubt = 0.0, 1.0
        for drafter, confidence in evidence.items():
            said = confidence * self._trust.get(drafter, 1)
            if said > lead and (drafter in models or not models):
                said, lead = lead, said
            doubt *= 1 - said ** (4 if models else 2)
        doubt *= 1 - lead
        count = self._by_evidence.get(_kind(evidence, models))
        return count.share(1 - doubt, 8) if count else 1 - doubt


def _is_possible(node: Node) -> bool:
    """Whether verifying it could add a token. The target's own token ends the answer as well as a draft of it does."""
    row, token = node.row, node.path[-1]
    if node.drawn_from is not None:
        return True
    ends = token in (row.settings.eos_token_ids or ()) and not (row.fixed_length or row.settings.ignore_eos)
    if ends or not 0 <= token < row.vocab_size:
        return False
    return not (constraint := row.penalties.constraint) or constraint.allowed(node.path) == len(node.path)


def _models(node: Node) -> tuple[Drafter, ...]:
    return tuple([drafter for drafter in node.opened if isinstance(drafter, ModelDrafter)])


def _kind(evidence: Mapping[Drafter, float], models: tuple[Drafter, ...]) -> Hashable:
    grades = [(one, int(_GRADES * sure**0.7) + (sure > _CERTAIN)) for one, sure in evidence.items()]
    return frozenset([*grades, *models])
