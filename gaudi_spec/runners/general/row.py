"""A row's text and its cache. What the cache cannot do is done by reading the text again, so any window is right."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.general.cache import NARROW, TextCache

CHECKPOINTS = 4


class Abilities(NamedTuple):
    """What a model does right beyond reading a whole prompt and then a token at a time, as in `generate`."""

    windows: bool = False  # it goes on by a few tokens at once, and takes them back
    chunks: bool = False  # it goes on by many tokens at once, also from a copy of its cache


class GeneralRow:
    def __init__(self, model: Any, can: Abilities, rope_switch: int | None = None) -> None:
        self._model, self._can, self._rope_switch = model, can, rope_switch
        self._text: list[int] = []
        self._cache: TextCache | None = None  # None too while a step changes it, in case that is interrupted
        self._checkpoints: dict[int, TextCache] = {}  # by length

    def read(self, window: Window) -> list[Tensor]:
        """The wanted logits, in pieces."""
        self._text[window.start :] = window.tokens
        first_wanted = window.end - window.wanted
        cache = self._take(window.start, window.kept)
        logits = []
        # Without chunks, a prompt waits until its logits are wanted, and is read whole.
        for begin, end in pairwise(self._cuts(cache.length, window) if window.wanted or self._can.chunks else ()):
            narrow = self._can.windows and begin > 0 and end - begin <= NARROW
            switches = self._rope_switch is not None and begin <= self._rope_switch < end
            if begin and (switches or not (narrow or self._can.chunks or end - begin == 1)):
                cache, self._checkpoints = TextCache(self._model), {}
            elif narrow and (end - begin > 1 or end > window.kept):
                cache.record()
            logits.append(cache.read(self._text[:end], max(end - max(first_wanted, begin), 0)))
        cache.keep(window.kept)
        if window.checkpoint and self._can.chunks:
            self._save(cache)
        self._cache = cache
        return logits

    def reusable(self, length: int) -> int:
        if self._cache is None:
            return 0
        length = min(length, self._cache.length)
        return (
            length
            if length >= self._floor(self._cache)
            else max((0, *(at for at in self._checkpoints if at <= length)))
        )

    def copy_prefix(self, source: GeneralRow, length: int) -> None:
        if source is not self:
            assert source._cache
            self._cache = None
            self._text, self._checkpoints = source._text[:length], dict(source._checkpoints)
            self._cache = source._cache.checkpoint().resume(source._cache)
        self._cache = self._take(length, length)

    def _take(self, start: int, kept: int) -> TextCache:
        """The cache, with no more than `start` tokens. Cutting it ends its record, so it is cut before any drafts."""
        cache, self._cache = self._cache, None
        self._checkpoints = {at: saved for at, saved in self._checkpoints.items() if cache and at <= start}
        if cache is None or not start:
            return TextCache(self._model)
        if start < self._floor(cache):
            return (
                self._checkpoints[max(self._checkpoints)].resume(cache) if self._checkpoints else TextCache(self._model)
            )
        if start < cache.length or kept >= cache.length or cache.recorded > 2 * NARROW:
            cache.cut(min(max(min(start, kept), self._floor(cache), 1), cache.length))
        return cache

    def _floor(self, cache: TextCache) -> int:
        return cache.floor if self._can.windows else cache.length

    def _cuts(self, begin: int, window: Window) -> list[int]:
        """The bounds of the forward passes that read the text from `begin` to the window's end."""
        end = window.end
        if not self._can.windows:
            return [begin, end] if self._can.chunks else [begin, *range(end - window.wanted + 1, end + 1)]
        # The last pass, which records every token's state, is narrow. It starts with a token that stays, or has only
        # one: Mamba-1's record of the state before several tokens is overwritten (transformers 5.27).
        last = begin if begin and end - begin <= NARROW else max(window.kept - 1, 1) if window.drafts else end
        return sorted({begin, last, min(last + 1, end) if last >= window.kept else last, end})

    def _save(self, cache: TextCache) -> None:
        """Keeps the first checkpoint, which is the system prompt's, and the latest ones."""
        cache.cut(cache.length)
        self._checkpoints[cache.length] = cache.checkpoint()
        if len(self._checkpoints) > CHECKPOINTS:
            del self._checkpoints[sorted(self._checkpoints)[1]]
