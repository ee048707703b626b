"""Carries tokens between the target's vocabulary and the assistant's.

A bridge only shapes guesses. The target's committed ids are never re-tokenized, so the answer cannot change.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.text import BROKEN, context_before, decode

_AGREEMENT = 0.99  # related models often name a few reserved tokens differently
_TAIL = 24  # the target's tokens that are translated afresh each round, before some are settled
_ANCHOR = "\u00a4"  # stands before a continuation, and is rare enough to merge with nothing


class SameIds:
    """One row's text for an assistant with the target's tokenizer. Its embedding table may be shorter."""

    translates = False

    def __init__(self, text: list[int], vocab_size: int) -> None:
        self.ids: list[int] = []  # the text in the assistant's vocabulary
        self.settled = 0  # how many of them will never change
        self._text = text  # the row's own list, which grows
        self._vocab_size = vocab_size

    def update(self) -> bool:
        """Bring `ids` up to date. False if the assistant cannot go on from here."""
        self.ids += [token if token < self._vocab_size else 0 for token in self._text[self.settled :]]
        self.settled = len(self.ids)
        return True

    def to_target(self, draft: Draft) -> Draft:
        return draft


class ThroughText(SameIds):
    """One row's text for an assistant with another tokenizer."""

    translates = True

    def __init__(self, text: list[int], vocab_size: int, target: Any, assistant: Any, target_vocab_size: int) -> None:
        super().__init__(text, vocab_size)
        self._target, self._assistant = target, assistant
        self._target_vocab_size = target_vocab_size
        self._translated = 0  # the target's tokens that `settled` stands for
        self._seen = 0
        self._whole = False  # whether the text ends on a whole character

    def update(self) -> bool:
        if self._seen != len(self._text):
            self._seen = len(self._text)
            del self.ids[self.settled :]
            if len(self._text) - self._translated > _TAIL:
                self._settle()
            tail = _decode(self._target, self._text, self._translated, len(self._text))
            self.ids += self._encode(tail.rstrip(BROKEN))
            self._whole = not tail.endswith(BROKEN)
        return self._whole and bool(self.ids)

    def to_target(self, draft: Draft) -> Draft:
        ids = self.ids[-4:] + draft.tokens
        text = _decode(self._assistant, ids, len(ids) - len(draft.tokens), len(ids)).split(BROKEN)[0]
        tokens = _encode_continuation(self._target, text)
        if max(tokens, default=0) >= self._target_vocab_size:
            return Draft()
        return Draft(tokens, [draft.confidences[at * len(draft.tokens) // len(tokens)] for at in range(len(tokens))])

    def _settle(self) -> None:
        """Translate for good up to a late token: the start of a word if there is one, else of a character."""
        cuts = range(len(self._text) - 2, len(self._text) - _TAIL, -1)
        after = {cut: _decode(self._target, self._text, cut, cut + 2) for cut in cuts}
        words = [cut for cut in cuts if after[cut][:1] == " " and after[cut][1:2].isalpha()]
        for cut in [*words, *cuts]:
            text = _decode(self._target, self._text, self._translated, cut)
            if not text.endswith(BROKEN) or cut == cuts[-1]:
                self.ids += self._encode(text)
                self.settled, self._translated = len(self.ids), cut
                return

    def _encode(self, text: str) -> list[int]:
        ids = _encode_continuation(self._assistant, text) if self.ids else self._assistant.encode(text, verbose=False)
        return [token for token in ids if token < self._vocab_size]


def choose_bridge(target: Any, assistant: Any, target_size: int, assistant_size: int) -> Callable[[list[int]], SameIds]:
    """What makes a row's bridge, for these tokenizers and embedding tables. No tokenizer means a shared one."""
    if target is None or assistant is None or same_vocabulary(target, assistant):
        return partial(SameIds, vocab_size=assistant_size)
    return partial(
        ThroughText, vocab_size=assistant_size, target=target, assistant=assistant, target_vocab_size=target_size
    )


def same_vocabulary(first: Any, second: Any) -> bool:
    if first is second:
        return True
    smaller, larger = sorted((first.get_vocab(), second.get_vocab()), key=len)
    return sum(larger.get(token) == token_id for token, token_id in smaller.items()) >= _AGREEMENT * len(larger)


def _decode(tokenizer: Any, ids: list[int], start: int, end: int) -> str:
    """The text of ids[start:end], with its leading space."""
    context = context_before(tokenizer, ids, start)
    return decode(tokenizer, context + ids[start:end])[len(decode(tokenizer, context)) :]


def _encode_continuation(tokenizer: Any, text: str) -> list[int]:
    """Encode without the space that some tokenizers put at the start of a text."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    anchor, ids = encode(_ANCHOR), encode(_ANCHOR + text)
    return ids[len(anchor) :] if ids[: len(anchor)] == anchor else encode(text)
