"""The base of drafters that need no model."""

from abc import abstractmethod
from collections.abc import Sequence

from gaudi_spec.decoding.draft import Draft, Vote
from gaudi_spec.decoding.drafter import Budget, Drafter, Proposal
from gaudi_spec.decoding.row import Row


class Guesser(Drafter):
    """It can also go on from another drafter's tokens, and so give an assistant hints."""

    def propose(self, rows: Sequence[Row], budget: Budget) -> Proposal:
        return Proposal([self.guess(row, length) for row, length in zip(rows, budget.lengths, strict=True)])

    @abstractmethod
    def guess(self, row: Row, limit: int, after: Sequence[int] = ()) -> Draft:
        """What may follow the row's text and then the tokens `after`."""

    @abstractmethod
    def hint(self, row: Row, limit: int, after: Sequence[int], spare_width: int) -> list[int]:
        """The guesses that are worth a position in an assistant's step, which has `spare_width` of them for free."""

    def vote(self, row: Row, after: Sequence[int], excerpted: bool) -> Vote | None:
        """If it knows something that the assistant does not. `excerpted`: the latter has not read the whole text."""
        return None
