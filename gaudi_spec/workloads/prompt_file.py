"""Prompt files: text, CSV, JSON, JSON Lines, Excel or Parquet."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from gaudi_spec.errors import InputError, require
from gaudi_spec.workloads import fields
from gaudi_spec.workloads.json_file import json_records, looks_like_json
from gaudi_spec.workloads.parquet import parquet_records
from gaudi_spec.workloads.prompt_set import Prompt, PromptSet
from gaudi_spec.workloads.records import BadRecord, RecordReader
from gaudi_spec.workloads.rules import Rules
from gaudi_spec.workloads.table import find_header, table_records
from gaudi_spec.workloads.template import Template
from gaudi_spec.workloads.text_file import decoded, display_name, head, lines, open_bytes
from gaudi_spec.workloads.workbook import workbook_records

logger = logging.getLogger(__name__)

_Records = Iterator[tuple[str, Any]]  # each with its place, for messages


def read_prompt_file(
    path: str | Path,
    column: str | None = None,
    *,
    template: Template | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    limit: int | None = None,
    rules: Rules = Rules.CURRENT,
) -> PromptSet:
    """The file's rows, or the first `limit` of them. `column` names the prompt's field where it is not obvious."""
    column = template.column if template else column
    with (
        _open_records(path, column, encoding, sheet, rules) as records,
        RecordReader(column, template, rules) as reader,
    ):
        rows = PromptSet(reader.row(record, where) for where, record in islice(records, limit))
    require(len(rows), f"There are no prompts in {display_name(path)}.")
    return rows


@contextmanager
def open_rows(path: str | Path, column: str | None, encoding: str | None) -> Iterator[Iterator[tuple[Prompt, Any]]]:
    """Each of the file's prompts alone, with the record that it was made from. A bad record is refused."""

    def read(where: str, record: Any) -> tuple[Prompt, Any]:
        if isinstance(record, BadRecord):
            raise InputError(record.error)
        return reader.prompt(record, where), record

    with _open_records(path, column, encoding, None, Rules.CURRENT) as records, RecordReader(column) as reader:
        yield (read(*one) for one in records)


@contextmanager
def _open_records(
    path: str | Path, column: str | None, encoding: str | None, sheet: str | None, rules: Rules
) -> Iterator[_Records]:
    name = display_name(path)
    with open_bytes(path) as data:
        workbook, parquet = head(data).startswith(b"PK\x03\x04"), head(data).startswith(b"PAR1\x15")
        require(workbook or sheet is None, f"{name} is not an Excel workbook. Drop --prompt_sheet.")
        require(not (encoding and (workbook or parquet)), f"{name} has its own encoding. Drop --prompt_encoding.")
        if workbook:
            yield workbook_records(data, name, column, sheet)
        elif parquet:
            yield parquet_records(data, name)
        else:
            with decoded(data, name, encoding) as text:
                yield _text_records(text, name, column, rules)


def _text_records(text: TextIO, name: str, column: str | None, rules: Rules) -> _Records:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    require(
        not re.fullmatch(r"```\w*\s*", text.readline(100)),
        f"{name} opens with a Markdown fence. Remove its first and last line, the ones with ```.",
    )
    if suffix in (".csv", ".tsv"):
        return table_records(text, name, column, tsv=suffix == ".tsv")
    if suffix in (".json", ".jsonl", ".ndjson") or (looks_like_json(text) and (suffix != ".txt" or column)):
        return json_records(text, name, column)
    headed = column is None and _opens_with_header(text, name)
    if column is not None or (headed and (suffix != ".txt" or rules < Rules.CURRENT)):
        return table_records(text, name, column)
    if headed:
        logger.warning("%s is read as one prompt a line. If its first line is a header, give --column_name.", name)
    if looks_like_json(text):
        logger.warning("%s looks like JSON, but is read as one prompt a line. Rename it to .json if it is.", name)
    trimmed = (line.lstrip("\ufeff").rstrip() for line in lines(text, name))
    return ((f"{name}, line {number}", line) for number, line in enumerate(trimmed, 1) if line)


def _opens_with_header(text: TextIO, name: str) -> bool:
    """Stricter than for a .csv file, since "Text, audio or video?" is a prompt."""
    header = find_header(text, name, None, rows=1)
    if header is None or not all(one.replace(" ", "_").isidentifier() for one in header.names if one):
        return False
    sure = any(fields.rank(one) == 0 for one in header.names)
    return sure or (len(header.names) > 1 and not any(" " in one for one in header.names))
