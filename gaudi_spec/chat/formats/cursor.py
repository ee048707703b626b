"""Reads an answer that is still arriving. A reader is a generator, which yields whenever it needs more text."""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import Any, TypeVar

import regex

from gaudi_spec.chat.markers import Markers
from gaudi_spec.decoding.text import PARSER_STAND_INS

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

END = chr(PARSER_STAND_INS[-1])  # follows the answer's last character
GAP = r"\s{0,256}+"  # bounded, as a match that waits for more text starts again with every token
HERE = "(?P<here>)"  # in a pattern: the cursor stops here, and the rest is only looked at
_compiled = lru_cache(maxsize=1024)(lambda pattern: regex.compile(pattern, regex.DOTALL))


class TextCursor:
    """More text must not be able to change a pattern's match, so none ends in a part that is optional."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.text, self.at = "", 0
        self._ended = False

    def feed(self, text: str, last: bool) -> None:
        self.text += text + END * last
        self._ended = last

    def since(self, start: int) -> str:
        return self.text[start : self.at].removesuffix(END)

    def take(self, *patterns: str) -> Reading[Any]:
        """Pass the first of these that matches here, and return its match, or None."""
        for pattern in map(_compiled, patterns):
            while (match := pattern.match(self.text, self.at, partial=not self._ended)) and match.partial:
                yield
            if match:
                self.at = match.end("here" if "here" in pattern.groupindex else 0)
                return match
        return None

    def need(self, *patterns: str) -> Reading[Any]:
        if not (match := (yield from self.take(*patterns))):
            raise ValueError("malformed")
        return match

    def scan(self, firsts: str, patterns: list[str], sink: Callable[[str], object]) -> Reading[Any]:
        """Hand text to `sink` until one of the patterns matches, or return None in front of the end.

        `firsts` has each character with which a match can begin.
        """
        candidates = _compiled(f"[{regex.escape(firsts)}{END}]")
        while True:
            found = candidates.search(self.text, self.at)
            start, self.at = self.at, found.start() if found else len(self.text)
            if start < self.at:
                sink(self.text[start : self.at])
            if not found:
                yield
            elif found[0] == END:
                return None
            elif match := (yield from self.take(*patterns)):
                return match
            else:
                self.at += 1
                sink(found[0])
