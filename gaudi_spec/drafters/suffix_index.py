"""Finds where the last few tokens of one text have occurred in another, or earlier in itself."""

from collections import defaultdict

END = -1  # stands between texts
LONGEST_MATCH = 24
_KEY_LENGTHS = (4, 2, 1)
_CANDIDATES = 8  # the latest occurrences of a key that are compared, so a round's cost does not grow with the text


class SuffixIndex:
    """Where each short run of tokens has ended, in a text that only grows."""

    def __init__(self, ids: list[int]) -> None:
        self.ids = ids
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = 1

    def followers(self, tail: tuple[int, ...], even: float) -> list[tuple[int, float]]:
        """What came next at the latest places that end like `tail`, with confidences.

        A match weighs the square of its length. One of length `even`, with no rival, is right half of the time.
        """
        ids = self.ids
        for end in range(self._indexed, len(ids)):
            for length in _KEY_LENGTHS:
                if length <= end:
                    self._ends[tuple(ids[end - length : end])].append(end)
        self._indexed = max(len(ids), 1)
        for key in (tail[-length:] for length in _KEY_LENGTHS):
            if ends := self._ends.get(key):
                break
        else:
            return []
        weights: dict[int, int] = {}
        for end in ends[-_CANDIDATES:]:
            length, most = len(key), min(end, len(tail))
            while length < most and ids[end - 1 - length] == tail[-1 - length]:
                length += 1
            weights[ids[end]] = weights.get(ids[end], 0) + length * length
        total = sum(weights.values()) + even * even
        return [(token, weight / total) for token, weight in weights.items() if token != END]
