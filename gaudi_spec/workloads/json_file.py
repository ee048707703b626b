"""JSON and JSON Lines. Either may come under the other's extension."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from gaudi_spec.errors import InputError
from gaudi_spec.workloads import fields

_DECODER = json.JSONDecoder(strict=False)  # a raw tab or line break in a string can mean only one thing
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark at each seam


def looks_like_json(text: TextIO) -> bool:
    """Whether the text opens with an object, or with a list of objects or strings; "[INST] ..." does not."""
    text.seek(0)
    return bool(re.match(r'\s*(\{\s*"|\[\s*[\[{"])', text.read(4096)))


def json_records(text: TextIO, name: str, column: str | None) -> Iterator[tuple[str, Any]]:
    """Each line's value, or each item of the file's one list, with its place for messages."""
    values = _values(text, name)
    opening = list(islice(values, 2))
    items = _items(opening[0][1], column) if len(opening) == 1 else None
    if items is None:
        yield from ((f"{name}, line {line}", value) for line, value in chain(opening, values))
    else:
        yield from ((f"{name}, item {number}", item) for number, item in enumerate(items, 1))


def _items(document: Any, column: str | None) -> list[Any] | None:
    """The list that a whole document stands for, as in `[...]` or `{"prompts": [...]}`; None for one record."""
    if isinstance(document, list):
        return None if column is None and fields.is_conversation(document) else document
    if not isinstance(document, dict):
        return None
    named = fields.candidates(document, column)
    lists = [key for key in named or document if isinstance(document[key], list)]
    if len(lists) != 1 or len(named) > 1:
        return None
    key, items = lists[0], document[lists[0]]
    if named:
        single = fields.is_conversation(items) or fields.plain_name(key) == "turns"
        return None if single else [item if isinstance(item, dict) else {key: item} for item in items]
    # Beside other text, a list of strings may be mere tags.
    return items if len(document) == 1 or all(isinstance(item, dict) for item in items) else None


def _values(text: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    """The top-level values and their lines. Only a value that spans lines makes us read the rest at once."""
    text.seek(0)
    for number, line in enumerate(text, 1):
        try:
            values = list(_parse(line, number, name))
        except InputError:
            yield from _parse(line + text.read(), number, name)
            return
        yield from values


def _parse(source: str, line: int, name: str) -> Iterator[tuple[int, Any]]:
    counted = end = 0
    while (start := _SPACE.match(source, end).end()) < len(source):  # type: ignore[union-attr]
        line += source.count("\n", counted, start)
        counted = start
        try:
            value, end = _DECODER.raw_decode(source, start)
        except json.JSONDecodeError as error:
            fault = line + source.count("\n", start, min(error.pos, len(source.rstrip())))
            place = f"line {line}" if fault == line else f"line {fault} (in the value that starts on line {line})"
            raise InputError(
                f"{name}, {place}, is not valid JSON: {error.msg.removesuffix(' at')}. JSON has double quotes, and no "
                "comments or trailing commas. For one prompt a line, use a .txt file."
            ) from None
        except (ValueError, RecursionError):
            raise InputError(f"{name}, line {line}, nests too deeply or holds too long a number.") from None
        yield line, value
