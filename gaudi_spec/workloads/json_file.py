"""JSON and JSON Lines. Either may come under the other's extension."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TextIO

import ijson

from gaudi_spec.errors import InputError, first_line, require
from gaudi_spec.workloads import fields, text_file
from gaudi_spec.workloads.messages import is_conversation
from gaudi_spec.workloads.records import BadRecord, has_known_layout

logger = logging.getLogger(__name__)

_DECODER = json.JSONDecoder(strict=False)  # a raw tab or line break in a string can mean only one thing
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark at each seam
_MOST_EMPTY = 10_000
_ADVICE = "JSON has double quotes, and no comments or trailing commas. For one prompt a line, use a .txt file."


class _Value(NamedTuple):
    where: str
    value: Any


def looks_like_json(text: TextIO) -> bool:
    """Whether the text opens with an object, or with a list of objects or strings; "[INST] ..." does not."""
    text.seek(0)
    return bool(re.match(r'\s*(\{\s*"|\[\s*[\[{"])', text.read(4096)))


def json_records(text: TextIO, name: str, column: str | None) -> Iterator[tuple[str, Any]]:
    """Each line's value, or each item of the file's one list, with its place for messages."""
    empty = 0
    for where, record in _records(text, name, column):
        if record == {}:  # as a spreadsheet's empty row is exported
            empty += 1
            require(empty <= _MOST_EMPTY, f"{name} has over {_MOST_EMPTY:,} empty records. Remove them.")
        else:
            yield where, record
    if empty:
        logger.info("%s has %d empty records, which are skipped.", name, empty)


def _records(text: TextIO, name: str, column: str | None) -> Iterable[_Value]:
    text.seek(0)
    opening = text.read(text_file.MAX_RECORD + 1)
    if _is_lines(opening):
        lines = enumerate(text_file.lines(text, name), 1)
        return (value for number, line in lines for value in _line(line, number, name))
    items: Iterable[Any] | None
    if len(opening) > text_file.MAX_RECORD:
        items = _long_list(text, name, column)
    else:
        values = list(_values(opening, 1, name))
        if len(values) != 1 or (items := _items(values[0].value, column)) is None:
            return values
    return (_Value(f"{name}, item {number}", item) for number, item in enumerate(items, 1))


def _is_lines(opening: str) -> bool:
    """Whether there are several lines, and one of the first two is a value that the other does not lead up to."""
    lines = [match[0].strip() for match in islice(re.finditer(r"\S.*", opening), 2)]
    if len(lines) < 2 or lines[0].endswith(("[", "{", ":", ",")):
        return False
    return any(not isinstance(one.value, BadRecord) for line in lines for one in _line(line, 1, ""))


def _line(line: str, number: int, name: str) -> list[_Value]:
    try:
        return list(_values(line, number, name))
    except InputError as error:
        ids = re.findall(r'"(custom_id|key|id)"\s*:\s*"([^"\\]*)"', line)[:1]
        return [_Value(f"{name}, line {number}", BadRecord(str(error), dict(ids)))]


def _values(source: str, line: int, name: str) -> Iterator[_Value]:
    """The values that follow each other in a text that starts on this line."""
    start = end = 0
    while (following := _SPACE.match(source, end).end()) < len(source):  # type: ignore[union-attr]
        line += source.count("\n", start, following)
        start = following
        try:
            value, end = _DECODER.raw_decode(source, start)
        except json.JSONDecodeError as error:
            line += source.count("\n", start, min(error.pos, len(source.rstrip())))
            reason = error.msg.removesuffix(" at")
            raise InputError(f"{name}, line {line}, is not valid JSON: {reason}. {_ADVICE}") from None
        except (ValueError, RecursionError):
            raise InputError(f"{name}, line {line}, nests too deeply or holds too long a number.") from None
        yield _Value(f"{name}, line {line}", value)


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


class _Feed:
    """The text as ijson reads it. It refuses to go on for more than a record's length without an item."""

    def __init__(self, text: TextIO, refusal: InputError) -> None:
        text.seek(0)
        self.since_item = 0
        self._text, self._refusal = text, refusal

    def read(self, size: int) -> bytes:
        if self.since_item > text_file.MAX_RECORD:
            raise self._refusal
        block = self._text.read(min(size, text_file.MAX_RECORD // 8))
        self.since_item += len(block)
        return block.encode()


def _long_list(text: TextIO, name: str, column: str | None) -> Iterator[Any]:
    """The items of a document that is too long to parse whole: a list, bare or as the only one in an object."""
    refusal = InputError(
        f"{name} has a value that is over the limit of {text_file.MAX_RECORD:,} characters, and is not one list of "
        "shorter records. Save it as JSON Lines, with one record a line."
    )
    feed, keys, lists = _Feed(text, refusal), [], []

    def events() -> Iterator[tuple[str, str, Any]]:
        for path, event, value in ijson.parse(feed, use_float=True):
            if event == "map_key" and not path:
                keys.append(value)
            elif event == "start_array" and path == (keys[-1] if keys else ""):
                lists.append(path)
            yield path, event, value

    try:
        stream = events()
        key = next((lists[0] for _ in stream if lists), "")
        for item in ijson.items(stream, f"{key}.item" if key else "item"):
            if is_conversation([item]) or _is_one_conversation(key, [item]):  # the list is a single prompt
                raise refusal
            feed.since_item = 0
            yield {key: item} if fields.rank(key, column) is not None and not isinstance(item, dict) else item
    except ijson.JSONError as error:
        raise InputError(f"{name} is not one valid JSON value: {first_line(error)} {_ADVICE}") from None
    if len(lists) != 1:
        raise refusal
    _note_beside(key, keys)


def _note_beside(key: str, keys: Iterable[str]) -> None:
    if others := [other for other in keys if other != key]:
        logger.info("The records are under %r. Not part of the prompts: %s.", key, fields.listing(others))
