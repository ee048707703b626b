"""Decides what a store of bounded size keeps."""

import heapq
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple


class Entry(NamedTuple):
    account: str  # the API key's hash
    key: bytes


class Ledger:
    """The account that holds most gives up its lowest rank. So no API key can push another below an equal share."""

    def __init__(self, limit: int, evict: Callable[[Entry], object]) -> None:
        self.limit, self.total = limit, 0  # bytes
        self._evict = evict
        self._entries: dict[Entry, tuple[float, int]] = {}  # rank and size
        self._bytes: Counter[str] = Counter()
        self._heaps: dict[str, list[tuple[float, Entry]]] = {}  # a rank that has risen since is put right when popped

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._entries

    def promote(self, entry: Entry, rank: float) -> bool:
        """Returns whether the rank of this entry, which is kept, has risen."""
        before, size = self._entries[entry]
        self._entries[entry] = max(before, rank), size
        return rank > before

    def admit(self, entry: Entry, size: int, rank: float) -> bool:
        """Make room for a new entry, unless it would be the first to go."""
        if size > self.limit:
            return False
        self._entries[entry] = rank, size
        self._bytes[entry.account] += size
        self.total += size
        heapq.heappush(self._heaps.setdefault(entry.account, []), (rank, entry))
        while self.total > self.limit:
            lowest = self._pop_lowest(max(self._bytes, key=self._bytes.__getitem__))
            self.remove(lowest)
            if lowest == entry:
                return False
            self._evict(lowest)
        return True

    def remove(self, entry: Entry) -> None:
        _, size = self._entries.pop(entry)
        self._bytes[entry.account] -= size
        self.total -= size

    def _pop_lowest(self, account: str) -> Entry:
        heap = self._heaps[account]
        while True:
            rank, entry = heapq.heappop(heap)
            if entry in self._entries:
                if (now := self._entries[entry][0]) == rank:
                    return entry
                heapq.heappush(heap, (now, entry))
