"""CSV, as spreadsheets and people write it."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TextIO

from gaudi_spec.errors import InputError, require
from gaudi_spec.workloads import fields
from gaudi_spec.workloads.text_file import MAX_FILE_BYTES

_SEPARATORS = (",", ";", "\t", "|")
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is part of the text
_ROWS_SEARCHED = 20


class Header(NamedTuple):
    separator: str
    line: int
    names: list[str]


def find_header(text: TextIO, column: str | None, rows: int = _ROWS_SEARCHED) -> Header | None:
    """The row that names the prompt's column, under whichever separator brings it out. Titles may precede it."""
    found = []
    for separator in _SEPARATORS:
        widest_above = 0
        for line, cells in islice(_rows(text, separator, strict=False), rows):
            names, width = [cell.strip() for cell in cells], _width(cells)
            ranks = [rank for name in names if len(name) < 200 and (rank := fields.rank(name, column)) is not None]
            # Beside a sentence, or under rows as wide as its own, a cell such as "question" is data, not a name.
            like_data = width <= widest_above or any(name.endswith(("?", ".", "!")) and " " in name for name in names)
            if ranks and (min(ranks) < fields.UNSURE or not like_data):
                header = Header(separator if len(cells) > 1 else _NO_SEPARATOR, line, names)
                found.append(((width == 1, min(ranks), line, -len(cells)), header))  # a lone "Prompts" may be a title
            widest_above = max(widest_above, width)
    return min(found)[1] if found else None


def table_records(text: TextIO, name: str, column: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row under the header, with its place for messages."""
    header = find_header(text, column)
    if header is None:
        first = max((next(_rows(text, mark, strict=False), (0, []))[1] for mark in _SEPARATORS), key=len)
        require(
            not first,
            f"{name} has no column called {column or 'prompt'!r}; its first row has {fields.listing(first)}. If that "
            "is the header, choose one with --column_name. If it is data, add a header row that says 'prompt'.",
        )
        return
    field = fields.choose_field(header.names, column, f"The header of {name}")
    width = _width(header.names)
    try:
        for line, cells in _rows(text, header.separator, after=header.line):
            where = f"{name}, line {line}"
            require(
                _width(cells) <= width,
                f"{where}, has more cells than the header. Put quotes around a text that holds {header.separator!r}.",
            )
            record: dict[str, Any] = dict(zip(header.names, cells + [""] * width, strict=False))
            if record[field].startswith("["):  # chat messages, written as JSON
                with suppress(ValueError, RecursionError):
                    value = json.loads(record[field])
                    if fields.is_conversation(value) or fields.plain_name(field) == "turns":
                        record[field] = value
            yield where, record
    except csv.Error as error:
        raise InputError(
            f'{name}, line {error}, has an unpaired quote. Put the whole text in quotes, and write a quote in it as "".'
        ) from None


def _rows(text: TextIO, separator: str, *, after: int = 0, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its first line. A `csv.Error` carries that line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    text.seek(0)
    lines = _trimmed(islice(text, after, None))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = after + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = after + reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None


def _width(cells: list[str]) -> int:
    """Without the empty cells that spreadsheets leave at a row's end."""
    return max(number for number, cell in enumerate(cells, 1) if cell.strip())


def _trimmed(lines: Iterator[str]) -> Iterator[str]:
    """Drop the spaces that end a row, and keep those inside a quoted cell."""
    quotes = 0
    for line in lines:
        quotes += line.count('"')
        yield line if quotes % 2 else line.rstrip("\n").rstrip(" ") + "\n"
