"""Which row a request takes: the one that its conversation was last in, else the least recently used."""

from collections.abc import Collection, Sequence
from itertools import count
from typing import NamedTuple

from gaudi_spec.decoding.prefix_cache import PrefixCache, common_prefix
from gaudi_spec.decoding.request import Request
from gaudi_spec.decoding.row import Row
from gaudi_spec.runners.base import Runner

_GENERATION_PROMPT = 16  # the most tokens that a chat template puts after the last message


class _Previous(NamedTuple):
    """The request that a row last served."""

    ended: int = 0  # counts up from 1
    length: int = 0  # of its prompt
    history: int = 0  # how much of the row a later prompt must share, to be the same conversation


class Placement:
    def __init__(self, target: Runner, prefixes: PrefixCache) -> None:
        self._prefixes = prefixes
        self._copies_prefix = target.traits.copies_prefix
        self._previous = [_Previous()] * target.rows
        self._endings = count(1)

    def note(self, row: Row) -> None:
        """Its request has ended, or was cancelled."""
        history = min(_history(row.request), row.cached)
        self._previous[row.index] = _Previous(next(self._endings), len(row.request.prompt_ids), history)

    def place(self, requests: Sequence[Request], taken: Collection[int]) -> list[int]:
        """Conversations get their rows first. Else a newcomer would displace one, and that one the next."""
        free = sorted(set(range(len(self._previous))).difference(taken), key=lambda at: (self._previous[at].ended, at))
        own: dict[int, int] = {}
        for at, request in enumerate(requests):
            if (index := self._own_row(list(request.prompt_ids), free)) is not None:
                own[at] = index
                free.remove(index)
        others = iter(free)
        return [own[at] if at in own else next(others) for at in range(len(requests))]

    def _own_row(self, prompt: list[int], free: list[int]) -> int | None:
        # A prompt that comes again may be another user's, so while a row is empty it leaves the last answer alone.
        has_spare = self._copies_prefix and not self._previous[free[0]].history
        shared = {
            index: length
            for index in free
            if (previous := self._previous[index]).history
            and not (has_spare and len(prompt) <= previous.length)
            and (length := common_prefix(self._prefixes.tokens(index), prompt)) >= previous.history
        }
        return max(shared, key=shared.__getitem__, default=None)


def _history(request: Request) -> int:
    """The length of the part of the prompt that a conversation's next turn repeats: up to its last message's end.

    What follows may be rewritten, as when a template opens a block of reasoning that it later drops.
    """
    prompt, ends = request.prompt_ids, request.settings.eos_token_ids or ()
    tail = range(len(prompt) - 1, max(len(prompt) - _GENERATION_PROMPT, 0), -1)
    return next((length for length in tail if prompt[length - 1] in ends), max(len(prompt) - 1, 1))


def message_boundaries(request: Request) -> list[int]:
    """Where later prompts are likely to part from this one: after its system prompt, and after its history."""
    prompt, ends, history = request.prompt_ids, request.settings.eos_token_ids or (), _history(request)
    return [next((length for length in range(2, history) if prompt[length - 1] in ends), history), history]
