"""Finds where the last few tokens of one text have occurred in another, or earlier in itself."""

from collections import defaultdict

LONGEST_MATCH = 24
_KEY_LENGTHS = (4, 2, 1)
_CANDIDATES = 8  # the latest occurrences of a key that are compared, so a round's cost does not grow with the text


class SuffixIndex:
    """Where each short run of tokens has ended, in a text that only grows."""

    def __init__(self, ids: list[int]) -> None:
        self.ids = ids
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = 1

    def matches(self, tail: list[int]) -> list[tuple[int, int]]:
        """The latest places that share the longest key with the end of `tail`, as (length of the match, its end)."""
        ids = self.ids
        for end in range(self._indexed, len(ids)):
            for length in _KEY_LENGTHS:
                if length <= end:
                    self._ends[tuple(ids[end - length : end])].append(end)
        self._indexed = max(len(ids), 1)
        for length in _KEY_LENGTHS:
            if ends := self._ends.get(tuple(tail[-length:])):
                return [(self._match_length(end, tail), end) for end in ends[-_CANDIDATES:]]
        return []

    def _match_length(self, end: int, tail: list[int]) -> int:
        most = min(end, len(tail), LONGEST_MATCH)
        return next((back for back in range(most) if self.ids[end - 1 - back] != tail[-1 - back]), most)
