"""Which row a prompt takes, and where in it a recurrent state is worth saving."""

from collections.abc import Collection, Sequence
from itertools import count
from typing import NamedTuple

from gaudi_spec.prefixes.cache import PrefixCache
from gaudi_spec.prefixes.matching import BLOCK, Scope
from gaudi_spec.runners.base import Runner

_GENERATION_PROMPT = 16  # the most tokens that a chat template puts after the last message
_DOCUMENT = 4 * BLOCK  # a message this long is likely to come again, with another question at its end


class _Previous(NamedTuple):
    """The prompt that a row last served."""

    ended: int = 0  # counts up from 1
    length: int = 0
    history: int = 0  # how much of the row a later prompt must share, to be the same conversation


class Placement:
    """A prompt takes the row that its conversation was last in, else the least recently used."""

    def __init__(self, target: Runner, prefixes: PrefixCache) -> None:
        self._prefixes = prefixes
        self._copies_prefix = target.traits.copies_prefix
        self._previous = [_Previous()] * target.rows
        self._by_age = list(range(target.rows))
        self._endings = count(1)

    def note(self, row: int, scope: Scope, prompt: Sequence[int], read: int) -> None:
        """The row's request has ended, or was cancelled."""
        history = scope.floor(prompt, min(_history(scope, prompt), read))
        self._previous[row] = _Previous(next(self._endings), len(prompt), history)
        self._by_age.append(self._by_age.pop(self._by_age.index(row)))

    def place(self, prompts: Sequence[tuple[Scope, list[int]]], taken: Collection[int]) -> list[int]:
        """Conversations get their rows first. Else a newcomer would displace one, and that one the next."""
        taken, own = set(taken), {}
        for at, (scope, prompt) in enumerate(prompts):
            if (row := self._own_row(scope, prompt, taken)) is not None:
                own[at] = row
                taken.add(row)
        others = (row for row in self._by_age if row not in taken)
        return [own[at] if at in own else next(others) for at in range(len(prompts))]

    def _own_row(self, scope: Scope, prompt: list[int], taken: Collection[int]) -> int | None:
        shared = {
            row: length
            for row, length in self._prefixes.matches(scope, prompt).items()
            if row not in taken and 0 < self._previous[row].history <= length
        }
        # A prompt that comes again may be another user's, so while a row is empty it leaves the last answer alone.
        oldest = (self._previous[row] for row in self._by_age if row not in taken)
        if shared and self._copies_prefix and not next(oldest).history:
            shared = {row: length for row, length in shared.items() if len(prompt) > self._previous[row].length}
        return max(shared, key=shared.__getitem__, default=None)


def _history(scope: Scope, prompt: Sequence[int]) -> int:
    """The length of the part of the prompt that a conversation's next turn repeats: up to its last message's end.

    What follows may be rewritten, as when a template opens a block of reasoning that it later drops.
    """
    tail = range(len(prompt) - 1, max(len(prompt) - _GENERATION_PROMPT, 0), -1)
    whole = scope.floor(prompt, max(len(prompt) - 1, 1))
    return next((length for length in tail if prompt[length - 1] in scope.ends), whole)


def likely_partings(scope: Scope, prompt: Sequence[int]) -> list[int]:
    """Where later prompts may part from this one: after its system prompt, its last document, and its history."""
    history = _history(scope, prompt)
    ends = [length for length in range(2, history) if prompt[length - 1] in scope.ends]
    document = [(history // BLOCK - 1) * BLOCK] if history - max(ends, default=0) >= _DOCUMENT else []
    return [*ends[:1], *document, history]
