"""Drafts by suffix lookup: what followed the last time that the text ended this way."""

from collections.abc import Sequence

from gaudi_spec.decoding.draft import Draft, Vote
from gaudi_spec.decoding.drafter import Calibration
from gaudi_spec.decoding.row import Row
from gaudi_spec.drafters.guesser import Guesser
from gaudi_spec.drafters.suffix_index import LONGEST_MATCH, SuffixIndex

_MOST_HINTS = 3
_VOTES = (0.05, 0.15, 0.3)  # by the length of the match


def _match_grade(evidence: float) -> int:
    length = int(evidence)
    return length - 1 if length < 8 else 7 + (length >= 12) + (length >= 20)


class SuffixLookup(Guesser):
    """Its evidence is the length of the match."""

    calibration = Calibration(_match_grade, (0.2, 0.35, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9))

    def __init__(self, by_default: bool) -> None:
        """`by_default` says whether it drafts for requests that leave `prompt_lookup` open."""
        self._by_default = by_default
        self._indexes: dict[Row, SuffixIndex] = {}

    def begin(self, row: Row) -> None:
        self._indexes[row] = SuffixIndex(row.ids)

    def end(self, row: Row) -> None:
        del self._indexes[row]

    def serves(self, row: Row) -> bool:
        return self._by_default if row.settings.prompt_lookup is None else row.settings.prompt_lookup

    def room(self, row: Row) -> int:
        return row.remaining if self.serves(row) else 0

    def hint(self, row: Row, limit: int, after: Sequence[int], spare_width: int) -> list[int]:
        """No more tokens than have matched."""
        match = self.guess(row, min(limit, spare_width, _MOST_HINTS), after)
        return match.tokens[: int(match.evidence[0])] if match.tokens else []

    def vote(self, row: Row, after: Sequence[int], excerpted: bool) -> Vote | None:
        """An assistant that has read the whole text copies from it better than this does."""
        if not (excerpted and (match := self.guess(row, 1, after)).tokens):
            return None
        return Vote(match.tokens[0], _VOTES[min(int(match.evidence[0]), len(_VOTES)) - 1])

    def guess(self, row: Row, limit: int, after: Sequence[int] = ()) -> Draft:
        length, end = max(self._indexes[row].matches([*row.ids[-LONGEST_MATCH:], *after]), default=(0, 0))
        if not length:
            return Draft("lookup")
        # A match that runs into the end of the text is a repetition, which goes on with the same period.
        period = [*row.ids[end : end + limit], *after]
        tokens = [period[depth % len(period)] for depth in range(limit)]
        return Draft("lookup", tokens, [length + depth for depth in range(limit)])
