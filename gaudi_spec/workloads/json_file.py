"""JSON and JSON Lines. Either may come under the other's extension."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from gaudi_spec.errors import require
from gaudi_spec.workloads import fields
from gaudi_spec.workloads.json_stream import JsonStream, ValueTooLongError
from gaudi_spec.workloads.messages import is_conversation
from gaudi_spec.workloads.records import has_known_layout
from gaudi_spec.workloads.text_file import too_long

logger = logging.getLogger(__name__)

_MOST_EMPTY = 10_000


def looks_like_json(text: TextIO) -> bool:
    """Whether the text opens with an object, or with a list of objects or strings; "[INST] ..." does not."""
    text.seek(0)
    return bool(re.match(r'\s*(\{\s*"|\[\s*[\[{"])', text.read(4096)))


def json_records(text: TextIO, name: str, column: str | None) -> Iterator[tuple[str, Any]]:
    """Each line's value, or each item of the file's one list, with its place for messages."""
    stream, empty = JsonStream(text, name), 0
    try:
        for where, record in _records(stream, name, column):
            if record == {}:  # as a spreadsheet's empty row is exported
                empty += 1
                require(empty <= _MOST_EMPTY, f"{name} has over {_MOST_EMPTY:,} empty records. Remove them.")
            else:
                yield where, record
    except ValueTooLongError:
        raise too_long(stream.where) from None
    if empty:
        logger.info("%s has %d empty records, which are skipped.", name, empty)


def _records(stream: JsonStream, name: str, column: str | None) -> Iterator[tuple[str, Any]]:
    if not stream.peek():
        return
    where = stream.where
    try:
        first = stream.value()
        items: Iterable[Any] | None = None if stream.peek() else _items(first, column)
    except ValueTooLongError:
        items = _long_document(stream, column)
    if items is not None:
        yield from ((f"{name}, item {number}", item) for number, item in enumerate(items, 1))
        return
    yield where, first
    while stream.peek():
        yield stream.where, stream.value()


def _items(document: Any, column: str | None) -> list[Any] | None:
    """The list that a whole document stands for, as in `[...]` or `{"prompts": [...]}`; None for one record."""
    if isinstance(document, list):
        return None if column is None and is_conversation(document) else document
    if not isinstance(document, dict):
        return None
    named = fields.candidates(document, column)
    lists = [key for key in named or document if isinstance(document[key], list)]
    if len(lists) != 1 or len(named) > 1 or (not named and has_known_layout(document)):
        return None
    key, items = lists[0], document[lists[0]]
    if named:
        if is_conversation(items) or _is_one_conversation(key, items):
            return None
        # What stands beside the list, such as a system text, goes with each of its texts.
        return [item if isinstance(item, dict) else document | {key: item} for item in items]
    # Beside other text, a list of strings may be mere tags.
    if len(document) > 1 and not all(isinstance(item, dict) for item in items):
        return None
    _note_beside(key, document)
    return items


def _is_one_conversation(key: str, items: list[Any]) -> bool:
    name = fields.plain_name(key)
    return name == "turns" or (name.startswith("conversation") and any(isinstance(item, str) for item in items))


def _long_document(stream: JsonStream, column: str | None) -> Iterator[Any]:
    """The items of a document that is too long to parse whole: a list, bare or as an object's one long member."""
    if stream.peek() == "{":
        stream.expect("{")
        keys: list[str] = []
        found = None
        while not keys or stream.expect(",}") == ",":
            keys.append(key := str(stream.value()))
            stream.expect(":")
            try:
                stream.value()
            except ValueTooLongError:
                if found is not None or fields.plain_name(key) in fields.CONVERSATIONS:
                    raise
                found, named = key, fields.rank(key, column) is not None
                yield from ({key: item} if named and not isinstance(item, dict) else item for item in _list(stream))
            if len(keys) > _MOST_EMPTY:
                raise ValueTooLongError
        if found is None:
            raise ValueTooLongError
        _note_beside(found, keys)
    else:
        yield from _list(stream)
    if stream.peek():  # so it was one line of several
        raise ValueTooLongError


def _list(stream: JsonStream) -> Iterator[Any]:
    if stream.peek() != "[":
        raise ValueTooLongError
    for item in stream.items():
        if is_conversation([item]):  # the list is a single prompt
            raise ValueTooLongError
        yield item


def _note_beside(key: str, keys: Iterable[str]) -> None:
    if others := [other for other in keys if other != key]:
        logger.info("The records are under %r. Not part of the prompts: %s.", key, fields.listing(others))
