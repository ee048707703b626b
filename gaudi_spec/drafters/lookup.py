"""Drafts by suffix lookup: what followed the last time that the text ended this way."""

from collections import defaultdict
from collections.abc import Sequence

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.drafter import Calibration
from gaudi_spec.decoding.row import Row
from gaudi_spec.drafters.guesser import Guesser

_KEY_LENGTHS = (4, 2, 1)
_CANDIDATES = 8  # the latest occurrences of a key that are compared, so a round's cost does not grow with the text
_LONGEST_MATCH = 24
_MOST_HINTS = 3


def _match_grade(evidence: float) -> int:
    length = int(evidence)
    return length - 1 if length < 8 else 7 + (length >= 12) + (length >= 20)


class SuffixLookup(Guesser):
    """Its evidence is the length of the match."""

    calibration = Calibration(_match_grade, (0.2, 0.35, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9))

    def __init__(self, by_default: bool) -> None:
        """`by_default` says whether it drafts for requests that leave `prompt_lookup` open."""
        self._by_default = by_default
        self._indexes: dict[Row, _Index] = {}

    def begin(self, row: Row) -> None:
        self._indexes[row] = _Index(row.ids)

    def end(self, row: Row) -> None:
        del self._indexes[row]

    def room(self, row: Row) -> int:
        wanted = row.settings.prompt_lookup
        return row.remaining if (self._by_default if wanted is None else wanted) else 0

    def hint(self, row: Row, limit: int, after: Sequence[int], spare_width: int) -> list[int]:
        """No more tokens than have matched."""
        match = self.guess(row, min(limit, spare_width, _MOST_HINTS), after)
        return match.tokens[: int(match.evidence[0])] if match.tokens else []

    def guess(self, row: Row, limit: int, after: Sequence[int] = ()) -> Draft:
        length, end = self._indexes[row].longest_match(after)
        if not length:
            return Draft("lookup")
        # A match that runs into the end of the text is a repetition, which goes on with the same period.
        period = [*row.ids[end : end + limit], *after]
        tokens = [period[depth % len(period)] for depth in range(limit)]
        return Draft("lookup", tokens, [length + depth for depth in range(limit)])


class _Index:
    """Where each short run of tokens has ended, in a text that only grows."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = 1

    def longest_match(self, after: Sequence[int]) -> tuple[int, int]:
        """The length of the longest earlier match for the text and `after`, and where the latest one ends."""
        ids = self._ids
        for end in range(self._indexed, len(ids)):
            for length in _KEY_LENGTHS:
                if length <= end:
                    self._ends[tuple(ids[end - length : end])].append(end)
        self._indexed = len(ids)
        tail = [*ids[-_LONGEST_MATCH:], *after]
        for length in _KEY_LENGTHS:
            if ends := self._ends.get(tuple(tail[-length:])):
                return max((self._match_length(end, tail), end) for end in ends[-_CANDIDATES:])
        return 0, 0

    def _match_length(self, end: int, tail: list[int]) -> int:
        most = min(end, _LONGEST_MATCH)
        return next((back for back in range(most) if self._ids[end - 1 - back] != tail[-1 - back]), most)
