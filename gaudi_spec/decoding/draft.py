"""Drafts as flat lists, which is how samplers take them and make them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from gaudi_spec.decoding.request import Origin

ROOT = -1  # as a parent: the last committed token

Guesses = list[tuple[int, float]]  # tokens with their confidences, the best first


class Unread(Protocol):
    """One row's drafts while they are on a card. The host knows their number, and names them by placeholders."""

    drafter: Any

    def forecast(self, acceptance: float) -> Sequence[float]:
        """The chances that they are expected to have, the best first. Any first few are a tree."""

    def draft(self, count: int) -> "Draft":
        """The best of them."""

    def seconds(self) -> float:
        """Wait for them. Returns the card's time for their steps without the host's, or 0 if one had run ahead."""

    def resolve(self, draft: "Draft") -> None:
        """Put numbers in the place of its placeholders."""

    def first_choices(self, committed: Sequence[int]) -> list[bool]:
        """Along these tokens, for as long as it has drafted on from them: whether its best guess was right."""


@dataclass(slots=True)
class Draft:
    """One row's: a chain that a model has drafted in one go, or the part of a tree that the target verifies."""

    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # of a model's chain
    # Under the rejection rule, the distribution that each of the first tokens was drawn from: an array or a tensor,
    # [vocabulary]. The others count as one-hot, as greedy, looked-up and re-tokenized drafts do.
    drawn_from: list[Any] = field(default_factory=list)
    # Until `settle`, the first tokens, parents and depths may be placeholders, which the target's runner takes.
    unread: Unread | None = None
    # These are for drafts to verify.
    parents: list[int] = field(default_factory=list)  # as in `Window.parents`
    depths: list[int] = field(default_factory=list)  # from 1
    origins: list[Origin] = field(default_factory=list)
    logits: Any = None  # once verified, if the host has them: the target's after the root and after each token
    # A card keeps the logits, and calls this with the best few tokens of each line, while it works on the next round.
    recycle: Callable[[Sequence[Guesses]], None] | None = None

    def path(self, at: int) -> list[int]:
        """The tokens from the root down to this place."""
        return [] if at == ROOT else [*self.path(self.parents[at]), self.tokens[at]]

    def child(self, parent: int, token: int) -> int | None:
        """The place of this token after that one, if it was drafted there."""
        for at in range(parent + 1, len(self.tokens)):
            if self.tokens[at] == token and self.parents[at] == parent:
                return at
        return None

    def settle(self) -> None:
        if self.unread:
            self.unread.resolve(self)
            self.unread = None
