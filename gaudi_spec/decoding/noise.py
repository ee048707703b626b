"""Sampling noise as a pure function of the request, the position and the token id.

Nothing here depends on the row, the batch or the round, so a seed gives one text however it is drafted. The hash
uses only wrapping int32 arithmetic, which is all that an HPU has, and runs on numpy arrays and tensors alike.
"""

import hashlib
import secrets
import struct
from array import array
from enum import IntEnum
from typing import TypeVar

import numpy as np
import torch

from gaudi_spec.decoding.request import Request

Array = TypeVar("Array", np.ndarray, torch.Tensor)
_PLACE = struct.Struct("<3q").pack
_BELOW_ONE = 1 - 2**-24
_SMALL = 2**-11  # below this, two terms of its series give log1p to the precision of float32


class Use(IntEnum):
    """Draws that must be independent of each other."""

    SHARED = 0  # the target's draw, and under the coupled rule the assistant's too
    DRAFT = 1  # the rejection rule's draft
    COIN = 2  # and its test


class Noise:
    """The keys of one request. A key is two little-endian int32 words for `exponentials`."""

    def __init__(self, request: Request) -> None:
        seed = secrets.randbits(64) if request.settings.seed is None else request.settings.seed
        prompt = array("q", request.prompt_ids).tobytes()
        secret = hashlib.blake2b(f"{seed},{request.sample},".encode() + prompt, digest_size=16).digest()
        self._keyed = hashlib.blake2b(secret, digest_size=8)
        self._first, self._recent = 0, list[bytes]()  # both models ask for each shared key, and often in two rounds

    def key(self, position: int, use: Use = Use.SHARED, attempt: int = 0) -> bytes:
        keyed = self._keyed.copy()
        keyed.update(_PLACE(position, use, attempt))
        return keyed.digest()

    def keys(self, position: int, count: int) -> list[bytes]:
        """The shared ones from this position on."""
        recent = self._recent[position - self._first :] if position >= self._first else []
        recent += map(self.key, range(position + len(recent), position + count))
        self._first, self._recent = position, recent
        return recent[:count]

    def coin(self, position: int) -> float:
        """Uniform in [0, 1)."""
        return int.from_bytes(self.key(position, Use.COIN)[:3], "little") / 2**24


def exponentials(token_ids: Array, first: Array, second: Array) -> Array:
    """An Exp(1) draw for each id, from int32 ids and key words that broadcast together.

    argmax(p / draws) is a sample of p: the Gumbel-max trick, as -log(draw) is Gumbel noise. The small draws decide
    how often rare tokens win, and log1p keeps their precision in float32.
    """
    bits = _mix(_mix(token_ids ^ first) + second) & 0x7FFFFFFF
    if isinstance(bits, np.ndarray):
        return -np.log1p(-np.minimum((bits.astype(np.float32) + 0.5) * 2**-31, _BELOW_ONE))
    uniform = ((bits.float() + 0.5) * 2**-31).clamp(max=_BELOW_ONE)
    # A card may compute log1p(x) as log(1 + x). The least draws would then be 0, and their tokens win at any odds.
    series = uniform * (1 + uniform / 2)
    return torch.where(uniform < _SMALL, series, -torch.log1p(-uniform))  # type: ignore[return-value]


def _mix(word: Array) -> Array:
    """MurmurHash3's finalizer on signed words. The masks make the shifts logical."""
    word = (word ^ ((word >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    word = (word ^ ((word >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return word ^ ((word >> 16) & 0xFFFF)
