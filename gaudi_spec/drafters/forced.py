"""Drafts the tokens that a grammar forces, such as a schema's keys."""

from collections.abc import Sequence

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.drafter import Calibration
from gaudi_spec.decoding.row import Row
from gaudi_spec.drafters.guesser import Guesser


class ForcedTokens(Guesser):
    calibration = Calibration(lambda _: 0, [0.99])

    def room(self, row: Row) -> int:
        return row.remaining if row.penalties.constraint else 0

    def guess(self, row: Row, limit: int, after: Sequence[int] = ()) -> Draft:
        tokens = row.penalties.constraint.forced(after)[:limit] if row.penalties.constraint else []
        return Draft("grammar", tokens, [1.0] * len(tokens))

    def hint(self, row: Row, limit: int, after: Sequence[int], spare_width: int) -> list[int]:
        """All of them: a position costs less than the step that it is sure to save."""
        return self.guess(row, limit, after).tokens
