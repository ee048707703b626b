"""A row's guesses while a round is planned. A chain is a tree with one branch, and plain decoding one with no nodes.

confidence  a drafter's own word for a token, from 0 to 1. A node's `evidence` is that of all who proposed it
odds        what the planner makes of that: the probability of the token, given its parent
chance      the product of the odds down to a node: the tokens that verifying it is expected to add. In a batch, it is
            weighed by what a token is worth in that row
floor       the chance below which a node is not worth its position in the window
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from gaudi_spec.decoding.draft import ROOT, Draft, Guesses, Unread

if TYPE_CHECKING:
    from gaudi_spec.decoding.drafter import Drafter
    from gaudi_spec.decoding.row import Row

_LONG_SHOT = 0.4  # of the floor. Other evidence, or the counts, may yet raise such a node above it
_chance = attrgetter("chance")


class Node:
    """A token that may follow its parent. The root is the last committed token."""

    __slots__ = ("chance", "children", "drawn_from", "evidence", "odds", "opened", "parent", "path", "row", "tree")

    def __init__(self, tree: Tree, parent: Node | None, path: tuple[int, ...]) -> None:
        self.tree, self.row, self.parent = tree, tree.row, parent
        self.path = path  # the tokens after the root, down to its own
        self.children: dict[int, Node] = {}
        self.evidence: dict[Drafter, float] = {}  # who proposed it, and how confidently
        self.opened: tuple[Drafter, ...] = ()  # who has been asked for its children
        self.drawn_from: Any = None  # under the rejection rule, the distribution that it was sampled from
        self.odds = 0.0
        self.chance = 0.0

    def tail(self, count: int) -> tuple[int, ...]:
        """The last tokens of the text that ends in this node's own."""
        return (*self.row.ids[-count:], *self.path)[-count:]

    def lineage(self) -> list[Node]:
        """From the root down to itself."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def proposed_by(self, drafter: Drafter) -> dict[Node, float]:
        """Its children that this drafter has proposed, with their confidences."""
        return {child: child.evidence[drafter] for child in self.children.values() if drafter in child.evidence}

    def add(self, token: int, drafter: Drafter, confidence: float, drawn_from: Any = None) -> Node:
        """Propose a child. A token that is one already gains the evidence. A sampled one replaces all others."""
        if drawn_from is not None:
            self.tree.prune(self)
        if not (child := self.children.get(token)):
            child = self.children[token] = Node(self.tree, self, (*self.path, token))
            self.tree.nodes.append(child)
        child.evidence[drafter] = confidence if confidence > 0 else 0  # a broken model's NaN too
        child.drawn_from = drawn_from
        self.tree.changed.add(self)
        return child

    def add_likely(self, guesses: Iterable[tuple[int, float]], drafter: Drafter) -> None:
        """`add` those of these tokens, with their confidences, that have any hope. Most do not, and nodes take time."""
        least = _LONG_SHOT * self.tree.floor
        for token, confidence in guesses:
            if confidence * self.chance >= least or token in self.children or not self.children:
                self.add(token, drafter, confidence)


class Tree:
    def __init__(self, row: Row, depth: int, size: int) -> None:
        """It may be `depth` deep. At most `size` nodes can be verified, or one branch if that is 0."""
        self.row, self.depth, self.size = row, depth, size
        self.root = Node(self, None, ())
        self.root.chance = 1.0
        self.least = 0.0  # the floor that the window's cost is expected to set
        self.nodes: list[Node] = []  # parents first
        self.changed: set[Node] = set()  # their children have new evidence, and need new odds
        self.best: list[Node] = []  # those that could be verified, the likeliest first
        self.verified: list[Node] = []  # in the order of the `Draft`
        self.unread: Unread | None = None  # a model's drafts on a card. They are no nodes here
        self.awaited: Sequence[float] = ()  # the chances that those are expected to have, the best first
        self.recycle: Callable[[Sequence[Guesses]], None] | None = None  # as in `Draft`

    @property
    def floor(self) -> float:
        """In a full tree, a new node must also displace the worst."""
        return max(self.least, self.best[-1].chance) if 0 < self.size == len(self.best) else self.least

    @property
    def required(self) -> int:
        """How many of the `best` must be verified. To drop a sampled draft for looking unlikely biases the text."""
        if self.row.fixed_length or (self.unread and not (self.size and self.best)):  # a card's were weighed before
            return len(self.offers())
        return sum(node.drawn_from is not None for node in self.best) if self.row.uses_rejection else 0

    def offers(self) -> Sequence[float]:
        """The chances of all that could be verified, the best first. A chain on a card has no rival."""
        if self.unread and not (self.size and self.best):
            return self.awaited
        own = [node.chance for node in self.best]
        return sorted([*own, *self.awaited], reverse=True)[: self.size] if self.unread else own

    def rank(self) -> None:
        """A child's chance is at most its parent's, so the first n of the `best` are a tree, for any n."""
        for node in self.nodes:
            node.chance = node.parent.chance * node.odds  # type: ignore[union-attr]
        ranked = sorted(filter(_chance, self.nodes), key=_chance, reverse=True) if self.size else self.chain()
        self.best = ranked[: self.size or self.depth]

    def chain(self) -> list[Node]:
        """The likeliest child of the root, the likeliest of that, and so on."""
        nodes = [self.root]
        while (children := nodes[-1].children) and (child := max(children.values(), key=_chance)).chance:
            nodes.append(child)
        return nodes[1:]

    def prune(self, node: Node) -> None:
        """Drop all that follows the node."""
        if node.children:
            depth, node.children = len(node.path), {}
            self.nodes = [other for other in self.nodes if other is node or other.path[:depth] != node.path]

    def graft(self, chain: Draft, drafter: Drafter, most: int) -> None:
        """Add a whole branch to the root."""
        node = self.root
        for depth, (token, confidence) in enumerate(
            zip(chain.tokens[: min(most, self.depth)], chain.confidences, strict=False)
        ):
            node.opened += (drafter,) * (drafter not in node.opened)
            node = node.add(token, drafter, confidence, chain.drawn_from[depth] if chain.drawn_from else None)

    def expect(self, unread: Unread) -> None:
        """What its drafter thinks of the nodes here is not known."""
        self.unread, self.root.opened = unread, tuple([one for one in self.root.opened if one is not unread.drafter])

    def draft(self, count: int) -> Draft:
        """The best nodes, depth first. The likeliest path leads, so that it is usually in its place if it is kept."""
        draft, self.verified = Draft(recycle=self.recycle), []
        if self.unread:  # they come first
            least = self.offers()[count - 1] if count and self.size and self.best else 2
            own = min(sum([node.chance >= least for node in self.best]), count)
            draft = self.unread.draft(taken := min(count - own, len(self.awaited)))
            if not (count := count - taken):
                return draft
        below: dict[Node | None, list[Node]] = {}
        for node in self.best[:count]:
            below.setdefault(node.parent, []).append(node)
        stack = [(ROOT, node) for node in reversed(below.get(self.root, ()))]
        while stack:
            parent, node = stack.pop()
            stack += [(len(draft.tokens), child) for child in reversed(below.get(node, ()))]
            self.verified.append(node)
            draft.tokens.append(node.path[-1])
            draft.parents.append(parent)
            draft.depths.append(len(node.path))
            draft.origins.append(max(node.evidence, key=node.evidence.__getitem__).origin)
            draft.drawn_from += [] if node.drawn_from is None else [node.drawn_from]
        return draft
