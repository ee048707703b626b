"""CSV and TSV, as spreadsheets, programs and people write them."""

from __future__ import annotations

import csv
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, NoReturn, TextIO

from gaudi_spec.errors import InputError, require
from gaudi_spec.workloads import fields
from gaudi_spec.workloads.fields import find_layout
from gaudi_spec.workloads.messages import is_conversation
from gaudi_spec.workloads.text_file import MAX_RECORD, lines

logger = logging.getLogger(__name__)

_SEPARATORS = (",", ";", "\t", "|")
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is part of the text
ROWS_SEARCHED = 20
_LISTS = ("turns", "history", "choices", "options")  # fields whose cells hold JSON


class Header(NamedTuple):
    separator: str
    line: int
    names: list[str]
    titles: int  # the rows above it that are not empty


class Cells(NamedTuple):
    line: int
    last_line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells that spreadsheets leave at a row's end."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())


def find_header(text: TextIO, name: str, column: str | None, rows: int = ROWS_SEARCHED) -> Header | None:
    """The row that names the prompt's column, under whichever separator brings it out. Titles may precede it."""
    found = []
    for separator in _SEPARATORS:
        opening = _opening(text, name, separator, rows)
        if (at := header_among(opening, column)) is not None:
            row = opening[at]
            names = [cell.strip() for cell in row.cells]
            fits = all(len(below.cells) == len(names) for below in opening[at + 1 : at + 2])
            header = Header(separator if len(names) > 1 else _NO_SEPARATOR, row.last_line, names, at)
            found.append(((row.width == 1, not fits, row.line, -len(names)), header))  # a lone "Prompts" may be a title
    return min(found)[1] if found else None


def header_among(rows: list[Cells], column: str | None) -> int | None:
    """A cell such as "question" may be data. So a header gives way to a later row only if it looks like a title."""
    header = None
    for at, row in enumerate(rows):
        names = [cell.strip() for cell in row.cells]
        ranks = [rank for name in names if len(name) < 200 and (rank := fields.rank(name, column)) is not None]
        if not ranks:
            continue
        widest = all(above.width < row.width for above in rows[:at])
        sentence = any(name.endswith(("?", ".", "!")) and " " in name for name in names)
        like_data = sentence or any(name.isdigit() for name in names)
        surest = min(ranks) == 0 and not like_data
        if header is None:
            if surest or (widest and (min(ranks) < fields.UNSURE or not sentence)):
                header = at
        elif (widest and not like_data) or (surest and at == header + 1 and rows[header].width == 1):
            header = at
    return header


def table_records(
    text: TextIO, name: str, column: str | None, *, tsv: bool = False
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row under the header, with its place for messages."""
    header = find_header(text, name, column)
    if header is None:
        first = max((row.cells for mark in _SEPARATORS for row in _opening(text, name, mark, 1)), key=len, default=[])
        if first:
            refuse_headless(name, first, column)
        return
    width = Cells(0, 0, header.names).width
    quoted = _has_quoting(text, name, header, width, tsv or header.separator == "\t")

    def rows() -> Iterator[tuple[str, list[str]]]:
        for row in _rows(text, name, header.separator, after=header.line, quoted=quoted):
            where = f"{name}, line {row.line}"
            require(
                row.width <= width,
                f"{where}, has more cells than the header. Put quotes around a text that holds {header.separator!r}.",
            )
            yield where, row.cells

    yield from under_header(name, header, rows(), column)


def under_header(
    name: str, header: Header, rows: Iterable[tuple[str, list[str]]], column: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows as records. A column whose name is missing or taken gets its number, so that no cell is lost."""
    if header.titles:
        logger.warning("The header of %s is line %d. The rows above it are skipped as titles.", name, header.line)
    used = find_layout(header.names, column, f"The header of {name}").names
    keys: dict[str, None] = {}
    for number, key in enumerate(header.names[: Cells(0, 0, header.names).width], 1):
        while not key or key in keys:
            key = f"{key or 'column'}_{number}"
        keys[key] = None
    unnamed = {key for key, given in zip(keys, header.names, strict=False) if not given}
    for where, cells in rows:
        record: dict[str, Any] = dict(zip(keys, cells + [""] * len(keys), strict=False))
        record |= {f"column_{at}": cell for at, cell in enumerate(cells, 1) if at > len(keys) and cell.strip()}
        record = {key: cell for key, cell in record.items() if cell or key not in unnamed}
        yield where, record | {field: _parsed(record[field], field, where) for field in used}


def refuse_headless(name: str, first: list[str], column: str | None) -> NoReturn:
    if column is not None:
        find_layout([cell.strip() for cell in first], column, f"The first row of {name}")  # names the closest
    raise InputError(
        f"{name} has no header with a column called 'prompt'; its first row has {fields.listing(first)}. If that is "
        "the header, choose with --column_name or --prompt_template. If it is data, add a header row."
    )


def _has_quoting(text: TextIO, name: str, header: Header, width: int, tabs: bool) -> bool:
    """Spreadsheets quote a cell of TSV as they do one of CSV. Most programs do not, so that a quote is just text."""
    doubt, spanning = None, None
    try:
        for row in _rows(text, name, header.separator, after=header.line):
            spanning = spanning or (row if row.last_line > row.line else None)
    except csv.Error as error:
        doubt = error
    if not (doubt or spanning):
        return True
    bare = _rows(text, name, header.separator, after=header.line, quoted=False)
    each_line_is_a_row = all(row.width <= width <= len(row.cells) and row.cells[0].strip() for row in bare)
    if tabs and each_line_is_a_row and (doubt or width > 1):
        logger.warning("Each line of %s is a whole row, so its quotes are read as text.", name)
        return False
    require(
        doubt is None,
        f'{name}, line {doubt}, has an unpaired quote. Put the whole text in quotes, and write a quote in it as "".',
    )
    if spanning and each_line_is_a_row:
        logger.warning(
            "Quotes make one row of lines %d to %d of %s. If they are several, quote each cell and double its quotes.",
            spanning.line,
            spanning.last_line,
            name,
        )
    return True


def _parsed(cell: str, field: str, where: str) -> Any:
    """Chat messages and other lists are written into a cell as JSON."""
    is_list = fields.plain_name(field) in (*_LISTS, *fields.CONVERSATIONS)
    if re.match(r'[\[{]\s*[\[\]{"]', cell):
        with suppress(ValueError, RecursionError):
            value = json.loads(cell)
            if is_list or is_conversation(value):
                return value
    # pandas and datasets write Python's or NumPy's notation, which cannot be read back for certain.
    if re.match(r"[\[{]+['\"]" if is_list else r"\[\{'(role|content|from)':", cell):
        raise InputError(f"{where}: {field!r} holds a list that is not JSON. Export the table as JSON Lines instead.")
    return cell


def _opening(text: TextIO, name: str, separator: str, count: int) -> list[Cells]:
    rows: list[Cells] = []
    with suppress(csv.Error):  # under the wrong separator, a quote may never end
        rows.extend(islice(_rows(text, name, separator, strict=False), count))
    return rows


def _rows(
    text: TextIO, name: str, separator: str, *, after: int = 0, strict: bool = True, quoted: bool = True
) -> Iterator[Cells]:
    """The rows that are not empty. A `csv.Error` carries the first line of its row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    reader = csv.reader(
        _trimmed(islice(lines(text, name), after, None), quoted),
        delimiter=separator,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = after + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Cells(line, after + reader.line_num, cells)
            line = after + reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None


def _trimmed(source: Iterator[str], quoted: bool) -> Iterator[str]:
    """Drop the spaces that end a row, and keep those inside a quoted cell."""
    quotes = 0
    for line in source:
        quotes += line.count('"') if quoted else 0
        yield line if quotes % 2 else line.rstrip("\n").rstrip(" ") + "\n"
