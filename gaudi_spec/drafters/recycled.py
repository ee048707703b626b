"""Drafts the tokens that the target has lately thought likely after the same last token or two.

Each verified position gives them for nothing, a rejected one too (Token Recycling, arXiv 2408.08696).
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from gaudi_spec.decoding.drafter import Drafter
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling.host_sampler import guess
from gaudi_spec.decoding.tree import Node, Tree
from gaudi_spec.drafters.lookup import SuffixLookup

_CAPACITY = 1 << 15  # contexts in a table; past this, the older half is forgotten
_TRUST = {
    2: 0.4,
    1: 0.25,
}  # by the length of the context: how much of the target's confidence carries over to a new one
_KEPT = 8  # tokens for each context
_MEMORY = 0.6  # the weight that they keep when the context comes again

_Table = dict[tuple[str | int | None, ...], dict[int, float]]  # by owner and context


class RecycledTokens(Drafter):
    def __init__(self, lookup: SuffixLookup) -> None:
        """It drafts where `lookup` does. A request that shares no past answers has a table to itself."""
        self._lookup = lookup
        self._shared: _Table = {}
        self._tables: dict[Row, _Table] = {}

    def begin(self, row: Row) -> None:
        self._tables[row] = self._shared if self._lookup.shares(row) else {}

    def room(self, row: Row) -> int:
        return self._lookup.room(row)

    def grow(self, nodes: Sequence[Node], depth: int) -> None:
        for node in nodes:
            table, owner, tail, found = self._tables[node.row], node.row.request.owner, node.tail(2), dict[int, float]()
            for length, trust in _TRUST.items():
                for token, confidence in table.get((owner, *tail[-length:]), {}).items():
                    found[token] = found.get(token, 0) + trust * confidence
            node.add_likely(found.items(), self)

    def observe(self, tree: Tree, committed: Sequence[int], logits: np.ndarray | None) -> None:
        if logits is None:
            return
        table, owner, text = (
            self._tables[tree.row],
            tree.row.request.owner,
            tree.row.ids[-len(committed) - 2 : -len(committed)],
        )
        # The likeliest texts come last, and so count for most.
        for node, line in reversed(list(zip((tree.root, *tree.verified), logits, strict=True))):
            best, tail = guess(line, None)[0], (*text, *node.path)
            for key in [(owner, *tail[-length:]) for length in _TRUST]:
                table[key] = _blend(table.pop(key, None), best)
        for key in list(islice(table, _CAPACITY // 2)) if len(table) > _CAPACITY else ():
            del table[key]

    def end(self, row: Row) -> None:
        del self._tables[row]

    def forget(self) -> None:
        self._shared.clear()


def _blend(old: dict[int, float] | None, new: list[tuple[int, float]]) -> dict[int, float]:
    if not old:
        return dict(new)
    both = {token: _MEMORY * confidence for token, confidence in old.items()}
    for token, confidence in new:
        both[token] = both.get(token, 0) + (1 - _MEMORY) * confidence
    return {token: both[token] for token in sorted(both, key=both.__getitem__, reverse=True)[:_KEPT]}
