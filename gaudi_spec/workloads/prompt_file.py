"""Prompt files: text, CSV, JSON or JSON Lines."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from gaudi_spec.errors import require
from gaudi_spec.workloads import fields
from gaudi_spec.workloads.json_file import json_records, looks_like_json
from gaudi_spec.workloads.prompt_set import Prompt, PromptSet
from gaudi_spec.workloads.table import find_header, table_records
from gaudi_spec.workloads.text_file import display_name, open_text

logger = logging.getLogger(__name__)


def read_prompt_file(
    path: str | Path, column: str | None = None, *, encoding: str | None = None, limit: int | None = None
) -> PromptSet:
    """The file's prompts, or the first `limit` of them. `column` names the field where it is not obvious."""
    with open_text(path, encoding) as text:
        prompts = PromptSet(islice(_prompts(_records(text, path, column), column), limit))
    require(len(prompts), f"There are no prompts in {display_name(path)}.")
    return prompts


def read_records(path: str | Path, column: str | None = None) -> Iterator[dict[str, Any]]:
    """The file's rows with all their fields. A bare text or conversation comes as `{"prompt": ...}`."""
    with open_text(path) as text:
        for _, record in _records(text, path, column):
            yield record if isinstance(record, dict) else {"prompt": record}


def _records(text: TextIO, path: str | Path, column: str | None) -> Iterator[tuple[str, Any]]:
    name = display_name(path)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    require(
        not re.fullmatch(r"```\w*\s*", text.readline(100)),
        f"{name} opens with a Markdown fence. Remove its first and last line, the ones with ```.",
    )
    if suffix in (".csv", ".tsv"):
        return table_records(text, name, column)
    if suffix in (".json", ".jsonl", ".ndjson") or (looks_like_json(text) and (suffix != ".txt" or column)):
        return json_records(text, name, column)
    if column is not None or _opens_with_header(text):  # from a pipe, or a spreadsheet's "Unicode text"
        return table_records(text, name, column)
    if looks_like_json(text):
        logger.warning("%s looks like JSON, but is read as one prompt a line. Rename it to .json if it is.", name)
    text.seek(0)
    lines = ((number, line.lstrip("\ufeff").rstrip()) for number, line in enumerate(text, 1))
    return ((f"{name}, line {number}", line) for number, line in lines if line)


def _opens_with_header(text: TextIO) -> bool:
    """Stricter than for a .csv file, since "Text, audio or video?" is a prompt."""
    header = find_header(text, None, rows=1)
    if header is None or not all(name.replace(" ", "_").isidentifier() for name in header.names if name):
        return False
    sure = any(fields.rank(name) == 0 for name in header.names)
    return sure or (len(header.names) > 1 and not any(" " in name for name in header.names))


def _prompts(records: Iterator[tuple[str, Any]], column: str | None) -> Iterator[Prompt]:
    names, field = None, ""
    for where, record in records:
        if not isinstance(record, dict):
            require(column is None, f"{where}, is not a record with fields. Drop --column_name.")
            yield fields.to_prompt(record, where)
        elif record:
            if record.keys() != names:
                chosen = fields.choose_field(record, column, f"{where},")
                # A file may mix "prompt" and "messages", but a row that lost its prompt must not offer its "text".
                require(
                    not field or fields.rank(chosen, column) != fields.UNSURE or fields.rank(chosen, field) == 0,
                    f"{where}, has no field {field!r}, as the rows before it do. Add it, or remove the row.",
                )
                if not field:
                    logger.info("The prompts are in the field %r.", chosen)
                names, field = record.keys(), chosen
            yield fields.to_prompt(record[field], where, field)
