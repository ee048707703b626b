"""The tokens that a drafter scores in place of the whole vocabulary, whose rows would be most of what it reads."""

from __future__ import annotations

import numpy as np

COMMON = 32768  # tokenizers number their tokens roughly by frequency
_SPECIAL = 512  # and add their special tokens at the end
_RECENT = 128  # tokens
_MOST_MISSED = 0.2  # of those. Past this, lost drafts cost more than scoring everything does


def shortlist(text: np.ndarray, vocab_size: int, common: int = COMMON) -> np.ndarray | None:
    """The common and the special tokens, and the text's own. None, for all, where those would miss too much."""
    special = vocab_size - _SPECIAL
    if special <= common:
        return None
    (places,) = np.nonzero((text >= common) & (text < special))
    own, first = np.unique(text[places], return_index=True)
    if np.count_nonzero(places[first] >= len(text) - _RECENT) > _MOST_MISSED * min(len(text), _RECENT):
        return None
    return np.concatenate([np.arange(common), own, np.arange(special, vocab_size)])
