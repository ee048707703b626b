"""The strings that delimit the parts of an answer. In one model a marker is a token, in another ordinary text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gaudi_spec.decoding.text import PARSER_STAND_INS, any_of


class Markers:
    """A parser sees a marker that is a token as one stand-in character, so its spelling in an answer is only text."""

    def __init__(self, spellings: Iterable[str], added: Mapping[str, int]) -> None:
        self.ids = {spelling: added[spelling] for spelling in spellings if spelling in added}
        self.pattern = any_of(self.ids)
        self._stand_ins = dict(zip(self.ids, map(chr, PARSER_STAND_INS[:-1]), strict=False))
        self._spellings = {ord(stand_in): spelling for spelling, stand_in in self._stand_ins.items()}

    @property
    def as_stand_ins(self) -> dict[int, str]:
        return {token: self._stand_ins[spelling] for spelling, token in self.ids.items()}

    @property
    def as_spellings(self) -> dict[int, str]:
        return {token: spelling for spelling, token in self.ids.items()}

    def seen(self, text: str) -> str:
        """The text as a parser sees it."""
        return self.pattern.sub(lambda match: self._stand_ins[match[0]], text)

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings)
