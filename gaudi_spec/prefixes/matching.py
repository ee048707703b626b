"""How much of one text another may reuse, and the keys by which prefixes are found.

A client sees how much of its prompt was reused, in `cached_tokens` and in the time. Were that exact, it could guess
another's text a token at a time. So a match ends only at a *mark*: the end of a block or of a message.
"""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from gaudi_spec.runners.row_memory import BLOCK

_BY_ITEM = 8


class Scope(NamedTuple):
    """Texts share prefixes only within one scope."""

    owner: str | None = None  # as in `Request`. None has nothing to hide from itself, and matches to the token
    ends: tuple[int, ...] = ()  # the tokens that end a message
    long: bool = False  # keys that were rotated by other RoPE factors are of no use

    def floor(self, ids: Sequence[int], length: int) -> int:
        """The longest prefix of at most this length at which a match may end."""
        if self.owner is None:
            return length
        block = length - length % BLOCK
        return next((end for end in range(length, block, -1) if ids[end - 1] in self.ends), block)

    def shared(self, ids: list[int], other: "Scope", other_ids: list[int], other_prompt: int = 0) -> int:
        """How far a text of this scope matches another. The other's whole prompt counts as a message."""
        if (self.owner, self.long) != (other.owner, other.long):
            return 0
        length = common_prefix(ids, other_ids)
        return max(self.floor(ids, length), other_prompt if other_prompt <= length else 0)


class Marks:
    """A text's marks, each with a hash of the scope and of all the tokens before it."""

    def __init__(self, scope: Scope, ids: list[int] | None = None) -> None:
        self.scope = scope
        self.keys = {0: _digest(repr((scope.owner, scope.long)).encode())}  # by length, ascending
        self._ids: list[int] = []
        self.follow(ids or [])

    def follow(self, ids: list[int]) -> tuple[list[bytes], list[bytes]]:
        """Become the marks of `ids`. Returns the keys that went, and those that came."""
        same, keys, ends = common_prefix(self._ids, ids), self.keys, self.scope.ends
        del self._ids[same:]
        went = []
        while next(reversed(keys)) > same:
            went.append(keys.popitem()[1])
        new = [end for end, token in enumerate(ids[same:], same + 1) if token in ends or not end % BLOCK]
        for end in new:
            start = (end - 1) // BLOCK * BLOCK
            keys[end] = _digest(keys[start] + array("q", ids[start:end]).tobytes())
        self._ids += ids[same:]
        return went, [keys[end] for end in new]


def account_of(owner: str | None) -> str:
    """The part that stands for the API key, which a client cannot change as it can its salt."""
    return (owner or "").partition("-")[0]


def common_prefix(first: list[int], second: list[int], start: int = 0) -> int:
    """The length of the shared beginning, given that the first `start` tokens agree."""
    end = len(first) if len(first) < len(second) else len(second)
    for at in range(start, start + _BY_ITEM):  # most texts part early
        if at >= end or first[at] != second[at]:
            return at if at < end else end
    start += _BY_ITEM
    while start < end:  # by slices, which compare much faster than items; short ones first
        middle = min((start + end + 1) // 2, 2 * start + 4)
        start, end = (middle, end) if first[start:middle] == second[start:middle] else (start, middle - 1)
    return end


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
