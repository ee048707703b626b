"""What a drafter proposes for one row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gaudi_spec.decoding.request import Origin

RunnerUp = tuple[int, int]  # (depth, token)


class Vote(NamedTuple):
    """A free drafter's say in an assistant's next draft."""

    token: int
    weight: float  # its share of the probability; the assistant's own guesses share the rest


class Unread(Protocol):
    """Where drafts wait on a device."""

    def read(self, placeholders: Sequence[int]) -> tuple[list[int], list[float]]:
        """Their tokens and their evidence."""


@dataclass(slots=True)
class Draft:
    """Guesses at a row's next tokens."""

    origin: Origin = "target"
    tokens: list[int] = field(default_factory=list)
    # For each token, the drafter's own evidence, such as a model's confidence or the length of a match.
    evidence: list[float] = field(default_factory=list)
    # Under the rejection rule, the distribution that each token was drawn from: an array or a tensor,
    # [vocabulary]. Empty means one-hot, as for greedy, looked-up and re-tokenized drafts.
    drawn_from: list[Any] = field(default_factory=list)
    # Second choices for `tokens`, with their probabilities. Nothing is drafted after them.
    runner_ups: dict[RunnerUp, float] = field(default_factory=dict)
    # Until `settle`, the tokens are placeholders, which the target's runner takes, and the evidence means nothing.
    unread: Unread | None = None

    @property
    def size(self) -> int:
        """The positions that it takes in a window."""
        return len(self.tokens) + len(self.runner_ups)

    def head(self, count: int, runner_ups: Iterable[RunnerUp] = ()) -> "Draft":
        if count >= len(self.tokens) and not self.runner_ups:
            return self
        kept = {runner_up: self.runner_ups[runner_up] for runner_up in runner_ups}
        return Draft(
            self.origin, self.tokens[:count], self.evidence[:count], self.drawn_from[:count], kept, self.unread
        )

    def settle(self) -> None:
        """Bring it to the host. After the target has verified a draft of the same proposal, this costs nothing."""
        if self.unread:
            (self.tokens, self.evidence), self.unread = self.unread.read(self.tokens), None
