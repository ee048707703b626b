"""What a token is worth in each row of a batch that no further prompt will join.

Such a batch lasts as many rounds as its slowest row needs. A token that another row gains saves only that row's
position in a later step. One that the slowest row gains saves the step's fixed cost too.
"""

import math
from collections.abc import Sequence

_SPREAD = 2.0  # tokens; a row that is this far ahead is e times less likely to end last


def weigh_by_lag(remaining: Sequence[int], can_draft: Sequence[bool], alone: float, together: float) -> list[float]:
    """Weights whose mean is 1 at most. `alone` and `together` are the costs of a plain step for one row and for all."""
    rows = len(remaining)
    position = min(max(together - alone, 0) / max(rows - 1, 1), together / rows)
    fixed = together - rows * position
    # Nothing can end the batch before a row that gets no drafts.
    floor = max((left for left, drafts in zip(remaining, can_draft, strict=True) if not drafts), default=0)
    most = max(remaining)
    odds = [math.exp((left - most) / _SPREAD) for left in remaining]
    total = sum(odds)
    return [
        rows * (position + fixed * odd / total * (left > floor)) / together
        for left, odd in zip(remaining, odds, strict=True)
    ]
