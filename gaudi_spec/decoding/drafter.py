"""The one protocol of all drafters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.row import Row
from gaudi_spec.runners.base import Runner


class Calibration(NamedTuple):
    """How to read a drafter's evidence. The pacer starts from these figures, and learns the real ones."""

    grade: Callable[[float], int]  # sorts evidence into a few grades
    priors: Sequence[float]  # for each grade, the chance that the target agrees
    shares: Sequence[float] = ()  # how often each grade occurs; by default, equally often


def confidence_grade(confidence: float) -> int:
    return 9 if confidence >= 0.9 else int(confidence * 10) if confidence > 0 else 0  # 0 for a broken model's NaN too


# For evidence that is a model's probability for its own token.
CONFIDENCE = Calibration(
    confidence_grade, (0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.7, 0.8, 0.85, 0.95), (0.03, 0.07, *[0.08] * 7, 0.34)
)


class Budget(NamedTuple):
    """What the pacer allows one call of `propose`."""

    lengths: Sequence[int]  # for each row, the most tokens that are of use; any further ones are dropped
    # Given the drafts so far, whether another step pays. Where reading them back is dear, it need not be asked.
    go_on: Callable[[list[Draft]], bool] = lambda _: True
    spare_width: int = 0  # further tokens that a step of the drafter's runner reads for next to nothing
    runner_ups: bool = False  # whether they could be verified


class Proposal(NamedTuple):
    drafts: list[Draft]  # one for each row
    steps: int = 0  # of the drafter's runner


class Drafter(ABC):
    """Proposes tokens for the target to verify, so it cannot change the answer.

    It learns what was accepted from `row.ids`, which grows between `begin` and `end`.
    """

    calibration: Calibration
    # The model whose steps it pays for, and which the pacer asks only while that pays. A drafter without one is
    # taken to be free, and is asked in every round.
    runner: Runner | None = None
    drafts_blocks: bool = False  # one step of it gives all of a round's drafts
    prefill_share: float = 1.0  # of the weights that a step reads, those that a token of its backlog goes through

    @property
    def takes_hints(self) -> bool:
        """Whether it reads a free drafter's sure tokens for a single row in one step, and drafts on from them."""
        return False

    def begin(self, row: Row) -> None:  # noqa: B027 - not every drafter keeps state
        """A request has taken the row."""

    def end(self, row: Row) -> None:  # noqa: B027
        """The request has ended, or was cancelled."""

    def forget(self) -> None:  # noqa: B027
        """Drop what is kept from earlier requests, the content of its runner's cache included."""

    def room(self, row: Row) -> int:
        """How many tokens it can draft for the row now."""
        return row.remaining

    def allow(self, row: Row, tokens: int) -> None:  # noqa: B027
        """There is time to read about this many tokens. It may read less of the text, or more, than it has so far."""

    def backlog(self, row: Row) -> int:
        """The committed tokens that its runner must read first. It is asked only after `room`."""
        return 0

    def prefill(self, rows: Sequence[Row], most: int) -> Collection[Row]:
        """Read `most` tokens of the backlogs that are longer than that. Returns their rows, which sit out the round."""
        return ()

    @abstractmethod
    def propose(self, rows: Sequence[Row], budget: Budget) -> Proposal:
        """Drafts for rows that have room."""
