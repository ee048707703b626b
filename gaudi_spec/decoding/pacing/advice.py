"""Tells the user why an assistant is not paying."""

from collections import Counter
from collections.abc import Callable
from typing import Literal

# What became of the assistant in a round that could have used it.
Verdict = Literal["drafted", "no room", "backlog", "not worth it"]

_WORTHWHILE = 1.1


def advise(
    verdicts: Counter[Verdict], right: float, step: float, verify: Callable[[int], float], blocks: bool
) -> str | None:
    """`right` is its acceptance. `step` and `verify(drafts)` are costs, in plain steps. One step may give `blocks`."""

    def speedup(drafts: int) -> float:
        return sum(right**depth for depth in range(drafts + 1)) / ((1 if blocks else drafts) * step + verify(drafts))

    if verdicts.total() < 25:
        return None
    ((usual, _),) = verdicts.most_common(1)
    if usual == "no room":
        why = "the text is longer than its context. Try an assistant with a longer one"
    elif usual == "backlog":
        why = "reading the prompt would cost it more than an answer this short can repay"
    elif max(map(speedup, (1, 2, 3, 5, 7))) > _WORTHWHILE:
        return None
    elif right < 0.45:
        why = f"it guesses only {right:.0%} of the target's tokens. Try a small model of the target's own family"
    elif step > verify(1) - 1:
        why = f"each of its steps costs about {step:.0%} of the target's. Try a smaller assistant"
    else:
        why = (
            f"verifying one draft makes the target's step about {verify(1) - 1:.0%} dearer, as the arithmetic units "
            "are busy already. Drafts pay most on a large target and a small batch"
        )
    return f"The assistant is not paying: {why}."
