"""With tools and a schema for the text, a call is made only if the model means to make one."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gaudi_spec.decoding.constraint import SharedMatcher


class CallPreference:
    """A model that wants to write "The" may find a call likelier than a brace, however unlikely both are.

    So where the grammar forbids its best token, it gets only those that go on as text.
    """

    def __init__(self, text_only: SharedMatcher) -> None:
        self._matcher = text_only.deep_copy()

    def steer(self, logits: np.ndarray, bias: Mapping[int, float], masked: np.ndarray) -> np.ndarray:
        wanted = logits.copy()
        wanted[list(bias)] += np.array(list(bias.values()), wanted.dtype)
        if masked[wanted.argmax()] > -np.inf:
            return masked
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        as_text = np.where(np.unpackbits(bits, count=len(masked), bitorder="little"), masked, -np.inf)
        return as_text if as_text.max() > -np.inf else masked

    def commit(self, token: int) -> bool:
        """Whether the answer can still be text."""
        return self._matcher.try_consume_tokens([token]) == 1
