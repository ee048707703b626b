"""What changes a row's logits before a token is chosen. Both samplers apply it, in the order of its members."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gaudi_spec.decoding.constraint import Constraint
from gaudi_spec.decoding.request import Request
from gaudi_spec.errors import require


class Penalties:
    """Each method describes the position that follows the committed text and then `drafts`."""

    def __init__(self, request: Request, ids: list[int], vocab_size: int) -> None:
        """`ids` is the row's own list, which grows."""
        self._settings = settings = request.settings
        self._ids = ids
        self._counts: Counter[int] = Counter()  # in the answer
        self._length = 0
        self.seen: np.ndarray | None = None  # bool [vocabulary]: the tokens that the repetition penalty applies to
        if settings.repetition_penalty != 1:
            self.seen = np.zeros(vocab_size, bool)
            self.seen[ids] = True
        require(
            request.matcher or not settings.constraint,
            f"This request's {settings.constraint} is not compiled. Make the request with engine.prompts.request.",
        )
        ends, shared = settings.eos_token_ids or (), request.owner is not None
        self.constraint = Constraint(request.matcher, ends, budgeted=shared) if request.matcher else None
        self.shapes = bool(self.constraint or settings.biases)  # whether `bias` or `mask` can have any effect
        self._counted = bool(settings.presence_penalty or settings.frequency_penalty)
        self._always = self.shapes or self.seen is not None or bool(settings.bad_words_ids)
        phrases = any(len(word) > 1 for word in settings.bad_words_ids)
        # Whether a position's description depends on which tokens the drafts before it are.
        self.follows_drafts = bool(self._counted or self.seen is not None or self.constraint or phrases)

    @property
    def active(self) -> bool:
        return self._always or self._length < self._settings.min_new_tokens

    def bias(self, drafts: Sequence[int] = ()) -> dict[int, float]:
        """What is added to some tokens' logits."""
        settings = self._settings
        bias = dict(settings.logit_bias or {})
        if self._counted:
            for token, count in (self._counts + Counter(drafts)).items():
                bias[token] = bias.get(token, 0) - settings.presence_penalty - settings.frequency_penalty * count
        return bias

    def banned(self, drafts: Sequence[int] = ()) -> list[int]:
        settings = self._settings
        banned = list(settings.eos_token_ids or ()) if self._length + len(drafts) < settings.min_new_tokens else []
        for *lead, last in settings.bad_words_ids:
            if not lead or [*self._ids[-len(lead) :], *drafts][-len(lead) :] == lead:
                banned.append(last)
        return banned

    def mask(self, drafts: Sequence[int] = ()) -> np.ndarray | None:
        """The only tokens allowed, as the bits of a `Constraint`."""
        return self.constraint.mask(drafts) if self.constraint else None

    def commit(self, token: int) -> str | None:
        """Returns why the answer cannot go on, if it cannot."""
        self._length += 1
        if self._counted:
            self._counts[token] += 1
        if self.seen is not None:
            self.seen[token] = True
        failure = self.constraint.commit(token) if self.constraint else None
        return failure and f"The constraint failed at new token {self._length}: {failure.rstrip('.')}."
