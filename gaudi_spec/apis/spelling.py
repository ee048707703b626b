"""The exact bytes of single tokens, for log-probabilities."""

import re
from typing import Any

from gaudi_spec.decoding.text import BROKEN

_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write a visible byte as itself, and the others in order from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Decoding one token alone would lose part of a character, and SentencePiece's leading space."""
    piece = tokenizer.convert_ids_to_tokens(token) if token < len(tokenizer) else None
    if not isinstance(piece, str):  # an embedding table is often padded past the vocabulary
        return b""
    if byte := _FALLBACK.fullmatch(piece):
        return bytes.fromhex(byte[1])
    text: str = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    if BROKEN in text and all(character in _BYTES for character in piece):
        return bytes(_BYTES[character] for character in piece)
    if piece.startswith("▁") and piece != text:
        text = piece.replace("▁", " ")
    return text.encode()
