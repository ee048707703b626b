"""Drafts, and what the pacer expects of the drafters that make them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from gaudi_spec.decoding.request import Origin
from gaudi_spec.decoding.row import Row
from gaudi_spec.runners.base import Runner

Hint = Callable[[list[int]], list[int]]  # from the drafts so far to those that may come next


@dataclass
class Draft:
    """Guesses at a row's next tokens."""

    origin: Origin = "target"
    tokens: list[int] = field(default_factory=list)
    # For each token, the drafter's own evidence: the assistant's confidence, or the length of lookup's match.
    evidence: list[float] = field(default_factory=list)
    # Under the rejection rule, the distribution that each token was drawn from: an array or a tensor,
    # [vocabulary]. Empty means one-hot, as for greedy, looked-up and re-tokenized drafts.
    drawn_from: list[Any] = field(default_factory=list)
    # Runners-up to `tokens`, as (depth, token), with their evidence. Nothing is drafted after them.
    seconds: dict[tuple[int, int], float] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The positions that it takes in a window."""
        return len(self.tokens) + len(self.seconds)

    def head(self, count: int, seconds: Iterable[tuple[int, int]] = ()) -> "Draft":
        kept = {second: self.seconds[second] for second in seconds}
        return Draft(self.origin, self.tokens[:count], self.evidence[:count], self.drawn_from[:count], kept)


class Lookup(Protocol):
    """A drafter that costs nothing."""

    def propose(self, row: Row, limit: int, after: Sequence[int] = ()) -> Draft:
        """What may follow the row's text and then the tokens `after`."""


class Assistant(Protocol):
    """A drafter that pays for each token with a step of its own model."""

    runner: Runner

    def room(self, row: Row) -> int:
        """How many tokens it can draft for the row now."""

    def backlog(self, row: Row) -> int:
        """The committed tokens that it must read first."""

    def propose(
        self, rows: Sequence[Row], length: int, go_on: Callable[[list[Draft]], bool], hint: Hint | None
    ) -> tuple[list[Draft], int]:
        """A draft for each row, of `length` tokens or fewer if `go_on` says so, and the steps taken.

        Where reading back is dear, `go_on` is not asked. A draft may be longer than the row has room for.
        `hint`, for a single row, guesses at the assistant's own next tokens: each one that is right saves a step.
        """
