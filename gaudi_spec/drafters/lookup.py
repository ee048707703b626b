"""Drafts what followed when a text ended the same way before: this one, or an answer that the engine has given."""

from collections import OrderedDict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gaudi_spec.decoding.drafter import Drafter
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.tree import Node
from gaudi_spec.drafters.suffix_index import END, LONGEST_MATCH, SuffixIndex

_CAPACITY = 1 << 16  # tokens of one owner's answers; past this, the older half is forgotten
_OWNERS = 8  # the latest, whose answers are kept
_LEAD_IN = 8  # tokens of each prompt's end, by which the start of its answer is found


class SuffixLookup(Drafter):
    def __init__(self, by_default: bool) -> None:
        """`by_default` says whether it drafts for requests that leave `prompt_lookup` open."""
        self._by_default = by_default
        self._indexes: WeakKeyDictionary[Row, SuffixIndex] = WeakKeyDictionary()

    def serves(self, row: Row) -> bool:
        return self._by_default if row.settings.prompt_lookup is None else row.settings.prompt_lookup

    def shares(self, row: Row) -> bool:
        """Whether the request drafts from its owner's earlier ones, and later ones from it."""
        return self.serves(row) if row.settings.past_answers is None else row.settings.past_answers

    def begin(self, row: Row) -> None:
        self._indexes[row] = SuffixIndex(row.ids)

    def room(self, row: Row) -> int:
        return row.remaining if self.serves(row) else 0

    def grow(self, nodes: Sequence[Node], depth: int) -> None:
        for node in nodes:
            node.add_likely(self._indexes[node.row].followers(node.tail(LONGEST_MATCH), even=3.5), self)

    def end(self, row: Row) -> None:
        del self._indexes[row]


class PastAnswers(Drafter):
    """For repetitive work, such as agents and extraction."""

    def __init__(self, lookup: SuffixLookup) -> None:
        self._lookup = lookup
        self._indexes: OrderedDict[str | None, SuffixIndex] = OrderedDict()

    def room(self, row: Row) -> int:
        return row.remaining if row.request.owner in self._indexes and self._lookup.shares(row) else 0

    def grow(self, nodes: Sequence[Node], depth: int) -> None:
        for node in nodes:
            node.add_likely(self._indexes[node.row.request.owner].followers(node.tail(LONGEST_MATCH), even=6), self)

    def end(self, row: Row) -> None:
        if self._lookup.shares(row) and row.completion.token_ids:
            index = self._indexes.pop(row.request.owner, None) or SuffixIndex([])
            index.ids += [*row.ids[-len(row.completion.token_ids) - _LEAD_IN :], END]
            full = len(index.ids) > _CAPACITY
            self._indexes[row.request.owner] = SuffixIndex(index.ids[-_CAPACITY // 2 :]) if full else index
            if len(self._indexes) > _OWNERS:
                self._indexes.popitem(last=False)

    def forget(self) -> None:
        self._indexes.clear()
