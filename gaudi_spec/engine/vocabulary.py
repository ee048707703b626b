"""A tokenizer as llguidance needs it."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Only the first token of a forced text is used. All of a long one would be tokenized for each mask, under the GIL.
_READ_BYTES = 1024


@lru_cache(maxsize=4)
def vocabulary_of(tokenizer: Any, vocab_size: int | None, end_tokens: tuple[int, ...]) -> LLTokenizer:
    """It takes up to a second or so, in which no other thread runs. Raises `ValueError` for a kind that is unknown."""
    from llguidance import LLTokenizer, TokenizerWrapper

    size = max(vocab_size or 0, len(tokenizer))
    wrapper = TokenizerWrapper(_as_text(tokenizer, size, end_tokens[0]))
    return LLTokenizer(wrapper, n_vocab=size, eos_token=list(end_tokens))


@lru_cache(maxsize=2)
def _as_text(tokenizer: Any, size: int, end_token: int) -> _AsText:
    from llguidance.hf import from_tokenizer

    return _AsText(from_tokenizer(tokenizer, size, end_token, slices=[]))  # it only spells, and makes no masks


class _AsText:
    """llguidance 1.9 tokenizes a forced text such as <think> to that token, which its own parser then refuses."""

    bos_token_id = None

    def __init__(self, usual: LLTokenizer) -> None:
        self._usual, self.eos_token_id = usual, usual.eos_token
        self.tokens = [usual.decode_bytes([token]) for token in range(usual.vocab_size)]
        self.special_token_ids = list(filter(usual.is_special_token, range(usual.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for token in self._usual.tokenize_bytes(text[:_READ_BYTES]):
            spelling = self.tokens[token]
            split = len(spelling) > 1 and self._usual.is_special_token(token)
            tokens += self(spelling[:1]) + self(spelling[1:]) if split else [token]
        return tokens
