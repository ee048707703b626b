"""Reads values as models write them: in JSON, in Python, or as Gemma 4 does, with bare keys and a token for quotes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from gaudi_spec.chat.formats.base import Call
from gaudi_spec.chat.formats.cursor import GAP, HERE, Reading, TextCursor
from gaudi_spec.chat.markers import Markers

RAW_QUOTE = '<|"|>'  # nothing is escaped between two of these
_WORDS = {"True": "true", "False": "false", "None": "null"}
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_LETTERS = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}
_ESCAPES = [
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}",
    r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})",
    r"""\\[ntrbf\\/"']""",  # before any other character a backslash is itself, as in Python
]
_BARE_KEY = r"""(?:[^][(){},:="']|\[\w{0,64}+\]){1,256}+"""  # such as filter[name]
_DEEPEST = 100


def read_arguments(cursor: TextCursor, call: Call) -> Reading[None]:
    """Pairs in braces or in parentheses."""
    closing = _CLOSING[(yield from cursor.need(GAP + "([{(])"))[1]]
    while (key := (yield from next_key(cursor, closing, first=not call.keys))) is not None:
        call.key(key)
        if quote := (yield from _take_quote(cursor)):
            call.quote()
            yield from _read_string(cursor, quote, call.piece)
            call.quote()
        else:
            call.value((yield from read_value(cursor)))


def next_key(cursor: TextCursor, closing: str, *, first: bool) -> Reading[str | None]:
    """Up to its value. None after the closing bracket."""
    if not (yield from _has_more(cursor, closing, first)):
        return None
    if quote := (yield from _take_quote(cursor)):
        key = yield from _whole_string(cursor, quote)
    else:
        key = cursor.markers.spelled((yield from cursor.need(rf"({_BARE_KEY}){HERE}[:=]"))[1].strip())
    yield from cursor.need(GAP + "[:=]")
    return key


def read_value(cursor: TextCursor, depth: int = 0) -> Reading[Any]:
    if quote := (yield from _take_quote(cursor)):
        return (yield from _whole_string(cursor, quote))
    start = (yield from cursor.need(GAP + "([[{(])", rf"{GAP}([\w.+-]{{1,1024}}+){HERE}."))[1]
    if start not in _CLOSING:
        return json.loads(_WORDS.get(start, start))
    if depth > _DEEPEST:
        raise ValueError("nested too deeply")
    if start == "{":
        pairs: dict[str, Any] = {}
        while (key := (yield from next_key(cursor, "}", first=not pairs))) is not None:
            pairs[key] = yield from read_value(cursor, depth + 1)
        return pairs
    items: list[Any] = []
    while (yield from _has_more(cursor, _CLOSING[start], not items)):
        items.append((yield from read_value(cursor, depth + 1)))
    return items


def value_of(text: str) -> Any:
    """Of a whole text. Raises `ValueError` if it is not one value."""
    cursor = TextCursor(Markers((), {}))
    cursor.feed(text, True)
    try:
        next(read_value(cursor))
    except StopIteration as done:
        if not text[cursor.at :].strip():
            return done.value
    raise ValueError("not one value")


def _has_more(cursor: TextCursor, closing: str, first: bool) -> Reading[bool]:
    if (yield from cursor.take(rf"{GAP},?+{GAP}\{closing}")):
        return False
    if not first:
        yield from cursor.need(GAP + ",")
    return True


def _take_quote(cursor: TextCursor) -> Reading[str | None]:
    quotes = (cursor.markers.seen(RAW_QUOTE), '"""', "'''", '"', "'")
    match = yield from cursor.take(*(f"{GAP}({re.escape(quote)})" for quote in quotes))
    return match and match[1]


def _whole_string(cursor: TextCursor, quote: str) -> Reading[str]:
    pieces: list[str] = []
    yield from _read_string(cursor, quote, pieces.append)
    return "".join(pieces)


def _read_string(cursor: TextCursor, quote: str, sink: Callable[[str], object]) -> Reading[None]:
    patterns = [re.escape(quote), *(_ESCAPES if quote[0] in "\"'" else ())]
    while match := (yield from cursor.scan(quote[0] + "\\", patterns, lambda text: sink(cursor.markers.spelled(text)))):
        if match[0] == quote:
            return
        sink(_unescaped(match[0]))
    raise ValueError("a string is not closed")


def _unescaped(escape: str) -> str:
    if len(escape) == 2:
        return _LETTERS.get(escape[1], escape[1])
    return json.loads(f'"{escape}"') if escape[1] == "u" else chr(int(escape[2:], 16))
