"""Drafts as flat lists, which is how samplers take them and make them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from gaudi_spec.decoding.request import Origin

ROOT = -1  # as a parent: the last committed token


class Unread(Protocol):
    """Where drafts wait on a device."""

    def read(self, tokens: Sequence[int]) -> tuple[list[int], list[float]]:
        """The tokens with the placeholders among them resolved, and the confidences of those."""


@dataclass(slots=True)
class Draft:
    """One row's: a chain that a model has drafted in one go, or the part of a tree that the target verifies."""

    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # of a model's chain
    # Under the rejection rule, the distribution that each of the first tokens was drawn from: an array or a tensor,
    # [vocabulary]. The others count as one-hot, as greedy, looked-up and re-tokenized drafts do.
    drawn_from: list[Any] = field(default_factory=list)
    # Until `settle`, tokens may be placeholders, which the target's runner takes, and the confidences mean nothing.
    unread: Unread | None = None
    # These are for drafts to verify.
    parents: list[int] = field(default_factory=list)  # as in `Window.parents`
    origins: list[Origin] = field(default_factory=list)
    logits: Any = None  # once verified, if the host has them: the target's after the root and after each token

    @property
    def depth(self) -> int:
        depths = {ROOT: 0}
        for at, parent in enumerate(self.parents):
            depths[at] = depths[parent] + 1
        return max(depths.values())

    def child(self, parent: int, token: int) -> int | None:
        """The place of this token after that one, if it was drafted there."""
        for at in range(parent + 1, len(self.tokens)):
            if self.tokens[at] == token and self.parents[at] == parent:
                return at
        return None

    def settle(self) -> None:
        """Bring it to the host. After the target has verified a draft of the same device, this costs nothing."""
        if self.unread:
            (self.tokens, self.confidences), self.unread = self.unread.read(self.tokens), None
