"""Keeps control tokens that are typed inside a message from becoming the chat's structure.

Before the template runs, each typed one is replaced by a placeholder. Whatever control tokens the rendered text then
holds are the template's. They alone become tokens, and the placeholders become their spelling, as ordinary text.
transformers' `sanitize_control_tokens` has the same aim, but 4.55, which a Gaudi needs, lacks it.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from gaudi_spec.decoding.text import added_tokens, any_of
from gaudi_spec.errors import require

# Random, so that no message can hold them. Digits pass unchanged through a template's filters, such as tojson.
_TYPED, _MEANT = (f"{secrets.randbits(128):039d}" for _ in range(2))
_TAG = re.compile(r"""[<\[].*[>\]]|([^\w\s"'])\w+\1""", re.DOTALL)  # or part of one, as DeepSeek's |DSML|
_PLACEHOLDER = re.compile(rf"{_TYPED}(\d{{8}})")


class ControlTokens:
    """The special tokens, and the other added tokens that the template writes, such as Qwen's <tool_response>."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._added = added_tokens(tokenizer)
        special = {one.content for one in self._added.values() if one.special} | set(tokenizer.all_special_tokens)
        self.ids: dict[str, int] = {
            one.content: token
            for token, one in self._added.items()
            if one.content.strip() and (one.content in special or _is_tag(one.content, template))
        }
        self.pattern = any_of(self.ids)
        self._special = any_of(special & self.ids.keys())
        self._control = set(self.ids.values()) - {tokenizer.unk_token_id}  # ordinary text can give that one

    def protect(self, value: Any, *, tags: bool = True) -> Any:
        """A copy with placeholders in every string. Without `tags`, only special tokens get one."""
        if isinstance(value, str):
            pattern = self.pattern if tags else self._special
            return pattern.sub(lambda match: f"{_TYPED}{self.ids[match[0]]:08d}", value)
        if isinstance(value, Mapping):
            return {self.protect(key, tags=tags): self.protect(item, tags=tags) for key, item in value.items()}
        return [self.protect(item, tags=tags) for item in value] if isinstance(value, list | tuple) else value

    def restore(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self._added[int(match[1])].content, text)

    def encode(self, rendered: str) -> list[int]:
        """The ids of a text that was rendered from protected values."""
        if _TYPED not in rendered:
            ids = self._tokenizer.encode(rendered, add_special_tokens=False, verbose=False)
            # A normalizer can make a control token of other characters, such as full-width ones.
            meant = sum(self.ids[spelling] in self._control for spelling in self.pattern.findall(rendered))
            if sum(token in self._control for token in ids) <= meant:
                return ids
        return self._encode_fast(rendered) if self._tokenizer.is_fast else self._encode_slow(rendered)

    def _encode_fast(self, rendered: str) -> list[int]:
        backend, originals = self._aliased
        text = self.restore(self.pattern.sub(lambda match: _alias(self.ids[match[0]]), rendered))
        ids = []
        for token in backend.encode(text, add_special_tokens=False).ids:
            if token in originals:
                ids.append(originals[token])
            elif token in self._control:  # it is a piece of the vocabulary too, as in Unigram models
                ids += [one.id for letter in self._added[token].content for one in backend.model.tokenize(letter)]
            else:
                ids.append(token)
        return ids

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """The tokenizer's own pipeline, which knows control tokens only by an alias; and its ids' original ones.

        The text is tokenized in one piece, since SentencePiece treats the start of a text differently.
        """
        from tokenizers import AddedToken, Tokenizer

        original = self._tokenizer.backend_tokenizer
        backend: Any = Tokenizer(original.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(original, stage) is not None:
                setattr(backend, stage, getattr(original, stage))
        added = {
            token: AddedToken(_alias(token), lstrip=one.lstrip, rstrip=one.rstrip, normalized=False)
            if one.content in self.ids
            else one
            for token, one in self._added.items()
        }
        backend.add_tokens(list(added.values()))
        return backend, {backend.token_to_id(one.content): token for token, one in added.items()}

    def _encode_slow(self, rendered: str) -> list[int]:
        """A tokenizer in Python encodes the texts between added tokens one by one anyway."""
        ids = []
        for at, piece in enumerate(re.split(f"({self.pattern.pattern})", rendered)):
            if at % 2:
                ids.append(self.ids[piece])
            elif piece:
                plain = self._tokenizer.encode(self.restore(piece), add_special_tokens=False, split_special_tokens=True)
                require(
                    self._control.isdisjoint(plain),
                    "A message holds a special token, which this model's tokenizer cannot read as text. "
                    "Take it out, or pass --parse_special_tokens if it is meant.",
                )
                ids += plain
        return ids


def _alias(token: int) -> str:
    return f"{_MEANT}{token:08d}"


def _is_tag(spelling: str, template: str) -> bool:
    """Some vocabularies add ordinary words too, and a template may happen to hold one."""
    return spelling in template and bool(_TAG.fullmatch(spelling))
