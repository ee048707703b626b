"""Turns committed tokens into text that is safe to show: whole characters, and no part of a stop string."""

from collections.abc import Sequence
from typing import Any

BROKEN = "\ufffd"  # what a tokenizer decodes part of a character to
_LONGEST_CONTEXT = 8
_LONGEST_WAIT = 64  # bytes that form no character within this many tokens never will


class TextStream:
    """Decodes only the last few tokens each time, so the cost does not grow with the text."""

    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._held = ""  # decoded, but it may be the start of a stop string
        self._context = context_before(tokenizer, prompt_ids, len(prompt_ids))
        self._pending: list[int] = []
        self._seen = len(decode(self._tokenizer, self._context))  # characters of context + pending that were passed on

    def push(self, token: int) -> str:
        """The text that this token makes final. Sets `stopped` if it completes a stop string."""
        self._pending.append(token)
        text = decode(self._tokenizer, self._context + self._pending)
        whole = text if len(self._pending) >= _LONGEST_WAIT else text.rstrip(BROKEN)
        fresh = whole[self._seen :]
        self._seen = max(self._seen, len(whole))
        if whole == text:
            if latest := decode(self._tokenizer, self._pending):
                self._context, self._seen = self._pending, len(latest)
            else:
                self._context = (self._context + self._pending) if fresh else self._context
            self._pending = []
        return self._release(self._held + fresh)

    def flush(self) -> str:
        """What was held back, now that the text has ended. A character cut short is left out."""
        held, self._held = self._held, ""
        return held

    def _release(self, text: str) -> str:
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        earliest = max(len(text) - max(map(len, self._stops), default=0), 0)
        starts = (at for at in range(earliest, len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    if tokenizer is None or not ids:
        return ""
    return tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)


def context_before(tokenizer: Any, ids: Sequence[int], end: int) -> list[int]:
    """A few tokens of whole text to decode ids[end:] behind: some tokenizers drop a space at the start of a text."""
    for start in range(end - 1, max(end - _LONGEST_CONTEXT, 0) - 1, -1):
        text = decode(tokenizer, ids[start:end])
        if text and BROKEN not in text:
            return list(ids[start:end])
    return []
