"""Drafts the tokens that the target has lately thought likely after the same last token or two.

Each verified position gives them for nothing, a rejected one too (Token Recycling, arXiv 2408.08696).
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from gaudi_spec.decoding.draft import Guesses
from gaudi_spec.decoding.drafter import Drafter
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling.host_sampler import guess
from gaudi_spec.decoding.tree import Node, Tree
from gaudi_spec.drafters.lookup import SuffixLookup

_CAPACITY = 1 << 15  # contexts in the shared table, of about 1 KB each; past this, the older half is forgotten
_TRUST = {2: 0.4, 1: 0.25}  # by the context's length: how much of the target's confidence holds in another text
_MEMORY = 0.6  # the weight that a context's tokens keep when it comes again
KEPT = 8  # tokens for each context

Table = dict[tuple[str | int | None, ...], dict[int, float]]  # tokens with their confidences, by owner and context


class RecycledTokens(Drafter):
    def __init__(self, lookup: SuffixLookup) -> None:
        """It drafts where `lookup` does. A request that shares no past answers has a table to itself."""
        self._lookup = lookup
        self.start: Table = {}  # nobody's, and never changed: for the contexts that a request's table lacks
        self.shared: Table = {}
        self._tables: WeakKeyDictionary[Row, Table] = WeakKeyDictionary()

    def begin(self, row: Row) -> None:
        self._tables[row] = self.shared if self._lookup.shares(row) else {}

    def room(self, row: Row) -> int:
        return self._lookup.room(row)

    def grow(self, nodes: Sequence[Node], depth: int) -> None:
        for node in nodes:
            row, tail = node.row, node.tail(2)
            table, owner, found = self._tables[row], row.request.owner, dict[int, float]()
            if node.parent is None:
                node.tree.recycle = partial(self._remember, table, node.tree, tail)
            for length, trust in _TRUST.items():
                for token, confidence in self._after(table, owner, tail[-length:]).items():
                    found[token] = found.get(token, 0) + trust * confidence
            node.add_likely(found.items(), self)

    def observe(self, tree: Tree, committed: Sequence[int], logits: np.ndarray | None) -> None:
        if tree.recycle and logits is not None and not tree.unread:  # a card's own nodes are not known here
            tree.recycle([guess(line, None)[0] for line in logits])

    def end(self, row: Row) -> None:
        self._tables.pop(row, None)

    def forget(self) -> None:
        self.shared.clear()

    def _remember(self, table: Table, tree: Tree, text: tuple[int, ...], guesses: Sequence[Guesses]) -> None:
        """`text` ends in the root. The likeliest nodes come last, and so count for most."""
        owner = tree.row.request.owner
        for node, best in reversed(list(zip((tree.root, *tree.verified), guesses, strict=True))):
            tail = (*text, *node.path)
            for context in (tail[-length:] for length in _TRUST):
                blended, key = _blend(self._after(table, owner, context), best), (owner, *context)
                table.pop(key, None)  # so that it is the newest
                table[key] = blended
        capacity = _CAPACITY if table is self.shared else _CAPACITY // 4
        for key in list(islice(table, capacity // 2)) if len(table) > capacity else ():
            del table[key]

    def _after(self, table: Table, owner: str | None, context: tuple[int, ...]) -> dict[int, float]:
        return table.get((owner, *context)) or self.start.get((None, *context)) or {}


def _blend(old: dict[int, float], new: Guesses) -> dict[int, float]:
    if not old:
        return dict(new)
    both = {token: _MEMORY * confidence for token, confidence in old.items()}
    for token, confidence in new:
        both[token] = both.get(token, 0) + (1 - _MEMORY) * confidence
    return {token: both[token] for token in sorted(both, key=both.__getitem__, reverse=True)[:KEPT]}
