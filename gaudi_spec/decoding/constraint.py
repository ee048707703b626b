"""Keeps one answer inside a grammar, with llguidance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gaudi_spec.prefixes.matching import common_prefix

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Constraint:
    """Masks are bits, uint8 [vocabulary / 8], the lowest first: those of the tokens that may come next.

    A matcher that meets a limit fails for good. So drafts are tried on a second one, and cannot end the answer.
    """

    def __init__(self, start: LLMatcher, end_tokens: Sequence[int]) -> None:
        self._matcher, self._lookahead = start.deep_copy(), start.deep_copy()
        self._ends = end_tokens
        self._drafts: list[int] = []  # what the second matcher has read past the committed text
        self._mask = _bits(self._matcher)

    def commit(self, token: int) -> str | None:
        """Returns why the answer cannot go on, if it cannot."""
        if not self._mask[token >> 3] >> (token & 7) & 1:
            return "the other settings forbid every token that it allows"
        if token in self._ends:
            return None
        followed = self._seek(self._drafts if self._drafts[:1] == [token] else [token])
        self._matcher.consume_token(token)
        self._mask = _bits(self._matcher)
        if followed:
            del self._drafts[0]
        else:
            self._restart()
        return self._matcher.get_error().strip().partition("\n")[0] or None

    def mask(self, drafts: Sequence[int] = ()) -> np.ndarray | None:
        """For the position after these drafts. None if the answer cannot get there."""
        if not drafts:
            return self._mask
        for _ in range(2):  # a limit may have been met only for the sake of earlier drafts
            mask = _bits(self._lookahead) if self._seek(drafts) else None
            if not self._lookahead.is_error():
                return mask
            self._restart()
        return None

    def allowed(self, drafts: Sequence[int]) -> int:
        """How many of the drafts the grammar allows."""
        return self._lookahead.validate_tokens(list(drafts)) if drafts and self._seek(()) else 0

    def forced(self, drafts: Sequence[int] = ()) -> list[int]:
        """The tokens that must follow the text and these drafts."""
        if not self._seek(drafts):
            return []
        return list(self._ends[:1]) if self._lookahead.is_stopped() else self._lookahead.compute_ff_tokens()

    def _seek(self, drafts: Sequence[int]) -> bool:
        """Bring the second matcher to the end of these drafts, if the grammar goes on there."""
        shared = common_prefix(self._drafts, list(drafts))
        if self._lookahead.is_error() or not self._lookahead.rollback(len(self._drafts) - shared):
            self._restart()
            shared = 0
        rest = list(drafts[shared:])
        read = 0 if any(token in self._ends for token in rest) else self._lookahead.try_consume_tokens(rest)
        self._drafts = list(drafts[: shared + read])
        return read == len(rest) and not self._lookahead.is_error()

    def _restart(self) -> None:
        self._lookahead, self._drafts = self._matcher.deep_copy(), []


def _bits(matcher: LLMatcher) -> np.ndarray:
    return np.frombuffer(matcher.compute_bitmask(), np.uint8)
