"""The fixed text around a call's name and arguments, as a pattern to read it by and as a grammar to write it by."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gaudi_spec.chat.formats.cursor import GAP
from gaudi_spec.chat.lark import Lark
from gaudi_spec.chat.markers import Markers

ID, NUMBER = "\ue000", "\ue001"  # stand for what differs from call to call
TAG = r"<[^<>\s=]+>|\[/?[A-Z_]{2,}\]"
_LEXEME = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_PATTERNS = {ID: r"[\w-]{1,128}+", NUMBER: r"\d{1,9}+"}
_TERMINALS = {ID: "/[A-Za-z0-9_-]{1,32}/", NUMBER: "/[0-9]{1,3}/"}


def lexemes(text: str) -> list[str]:
    """Tags, words and single characters."""
    return _LEXEME.findall(text)


def shared_start(first: Sequence[str], second: Sequence[str]) -> str:
    count = next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
    return "".join(first[:count])


def pattern(text: str, markers: Markers, skipped: str = "") -> str:
    """White space may stand between any two lexemes, or be missing. So may the characters of `skipped`."""
    kept = (one for one in lexemes(markers.seen(text)) if one.strip() and one not in skipped)
    return gap(skipped).join(_PATTERNS.get(one) or re.escape(one) for one in kept)


def gap(skipped: str) -> str:
    return rf"[\s{re.escape(skipped)}]{{0,256}}+" if skipped else GAP


def expression(lark: Lark, text: str) -> str:
    parts = re.split(f"([{ID}{NUMBER}])", text)
    return " ".join(_TERMINALS.get(part) or lark.stepwise(part) for part in parts)
