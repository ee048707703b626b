"""Turns committed tokens into text that is safe to show: whole characters, and no part of a stop string."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

BROKEN = "\ufffd"  # what a tokenizer decodes part of a character to
_WHOLE_BROKEN = (BROKEN, "ï¿½", "<0xEF><0xBF><0xBD>")  # U+FFFD itself: as a piece, byte-level, and as fallback bytes
_LONGEST_CONTEXT = 8
_LONGEST_WAIT = 64  # bytes that form no character within this many tokens never will

# A token is told from its spelling by a lone surrogate that stands in for it, since no decoded text holds one.
# Parsers take theirs from the high surrogates, and stop strings from the low ones.
PARSER_STAND_INS = range(0xD800, 0xDC00)
_STOP_STAND_INS = range(0xDC00, 0xE000)


class Stops:
    """Cuts a text that comes in pieces at the first of some strings, and holds back what may be the start of one."""

    def __init__(self, stops: Collection[str]) -> None:
        self.stopped = False
        self.held = ""
        self.strings = stops

    def release(self, fresh: str, *, armed: bool = True) -> str:
        """Unless it is `armed`, a string that this piece completes is passed over."""
        if not self.strings:
            return fresh
        text = self.held + fresh
        places = (text.find(stop, max(len(self.held) - len(stop) + 1, 0)) for stop in self.strings if armed)
        if found := [at for at in places if at >= 0]:
            self.stopped, self.held = True, ""
            return text[: min(found)]
        cut = partial_match(text, self.strings)
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


class TextStream:
    """Decodes only the last few tokens each time, so the cost does not grow with the text.

    Special tokens give no text, except those in `markers`. A stop string may hold any of them.
    """

    def __init__(
        self, tokenizer: Any, prompt_ids: Sequence[int], stops: Sequence[str], markers: Mapping[int, str] | None = None
    ) -> None:
        self.armed = True  # whether stop strings count yet
        self._tokenizer = tokenizer
        self._markers = dict(markers or {})
        self._hidden: dict[int, str] = {}  # stand-ins for the special tokens that only a stop string needs to see
        self._stops = Stops({*stops, *self._with_stand_ins(stops)})
        self._unhide = dict.fromkeys(map(ord, self._hidden.values()))
        self._context = context_before(tokenizer, prompt_ids, len(prompt_ids))
        self._pending: list[int] = []
        self._seen = len(decode(self._tokenizer, self._context))  # characters of context + pending that were passed on

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def push(self, token: int) -> str:
        """The text that this token makes final. Sets `stopped` if it completes a stop string."""
        if marker := self._markers.get(token) or self._hidden.get(token):
            return self._release(self._decode(wait=False) + marker)
        self._pending.append(token)
        return self._release(self._decode(wait=len(self._pending) < _LONGEST_WAIT))

    def end(self, token: int) -> str:
        """For an end-of-text token, which gives no text but may complete a stop string."""
        fresh = self._markers.get(token) or self._hidden.get(token, "")
        return self._release(fresh) if any(stop in self._stops.held + fresh for stop in self._stops.strings) else ""

    def flush(self) -> str:
        """What was held back, now that the text has ended. A character cut short is left out."""
        return self._stops.flush().translate(self._unhide)

    def _decode(self, *, wait: bool) -> str:
        """The pending tokens' new text. With `wait`, bytes at the end may yet become a character."""
        text = decode(self._tokenizer, self._context + self._pending)
        whole = text.rstrip(BROKEN) if wait and text.endswith(BROKEN) and not self._ends_whole() else text
        fresh = whole[self._seen :]
        self._seen = max(self._seen, len(whole))
        if whole == text:
            if fresh and len(self._context) < _LONGEST_CONTEXT and text.isascii():  # which saves a call
                self._context += self._pending
            elif latest := decode(self._tokenizer, self._pending):
                self._context, self._seen = self._pending, len(latest)
            else:
                self._context = (self._context + self._pending) if fresh else self._context
            self._pending = []
        return fresh

    def _ends_whole(self) -> bool:
        pieces = self._tokenizer.convert_ids_to_tokens(self._pending[-3:])
        return "".join(piece for piece in pieces if isinstance(piece, str)).endswith(_WHOLE_BROKEN)

    def _release(self, fresh: str) -> str:
        text = self._stops.release(fresh, armed=self.armed)
        return text.translate(self._unhide) if self._unhide else text

    def _with_stand_ins(self, stops: Sequence[str]) -> list[str]:
        """The stop strings as they appear when the model writes their special tokens as tokens."""
        added = added_tokens(self._tokenizer) if stops else {}
        named = {
            one.content: token
            for token, one in added.items()
            if (one.special or token in self._markers) and any(one.content in stop for stop in stops)
        }
        if not named:
            return []
        unmarked = (token for token in named.values() if token not in self._markers)
        self._hidden = dict(zip(unmarked, map(chr, _STOP_STAND_INS), strict=False))
        texts = self._hidden | self._markers
        return [any_of(named).sub(lambda match: texts.get(named[match[0]], match[0]), stop) for stop in stops]


def partial_match(text: str, targets: Collection[str]) -> int:
    """Where the tail begins that more text could turn into one of the targets; the length, if there is none."""
    earliest = max(len(text) - max(map(len, targets), default=0), 0)
    starts = (at for at in range(earliest, len(text)) if any(target.startswith(text[at:]) for target in targets))
    return next(starts, len(text))


def any_of(spellings: Collection[str]) -> re.Pattern[str]:
    """Matches as a tokenizer matches added tokens: the longest at each place."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def added_tokens(tokenizer: Any) -> dict[int, Any]:
    """By id. transformers 5's tokenizer over mistral-common has a method of this name, which only raises."""
    added = getattr(tokenizer, "added_tokens_decoder", None)
    return dict(added) if isinstance(added, Mapping) else {}


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    if tokenizer is None or not ids:
        return ""
    kind: type = type(tokenizer)
    if _only_wraps(kind):  # the wrapper takes several times as long, for each token of each row
        return tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True)
    return tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)


@cache
def _only_wraps(kind: type) -> bool:
    """Whether it decodes by transformers' common code around the tokenizers library, with nothing of its family's."""
    modules = [getattr(getattr(kind, name, None), "__module__", "") for name in ("decode", "_decode")]
    return hasattr(kind, "backend_tokenizer") and all(one.startswith("transformers.tokenization_") for one in modules)


def context_before(tokenizer: Any, ids: Sequence[int], end: int) -> list[int]:
    """A few tokens of whole text to decode ids[end:] behind: some tokenizers drop a space at the start of a text."""
    for start in range(end - 1, max(end - _LONGEST_CONTEXT, 0) - 1, -1):
        text = decode(tokenizer, ids[start:end])
        if text and BROKEN not in text:
            return list(ids[start:end])
    return []
