"""Prompt files: text, CSV, JSON or JSON Lines."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from gaudi_spec.errors import require
from gaudi_spec.workloads import fields
from gaudi_spec.workloads.json_file import json_records, looks_like_json
from gaudi_spec.workloads.prompt_set import Prompt, PromptSet
from gaudi_spec.workloads.records import RecordReader
from gaudi_spec.workloads.table import find_header, table_records
from gaudi_spec.workloads.text_file import display_name, lines, open_text

logger = logging.getLogger(__name__)


def read_prompt_file(
    path: str | Path, column: str | None = None, *, encoding: str | None = None, limit: int | None = None
) -> PromptSet:
    """The file's prompts, or the first `limit` of them. `column` names the field where it is not obvious."""
    with open_rows(path, column, encoding) as rows:
        prompts = PromptSet(prompt for prompt, _ in islice(rows, limit))
    require(len(prompts), f"There are no prompts in {display_name(path)}.")
    return prompts


@contextmanager
def open_rows(path: str | Path, column: str | None, encoding: str | None) -> Iterator[Iterator[tuple[Prompt, Any]]]:
    """Each of the file's prompts, with the record that it was made from."""
    with open_text(path, encoding) as text, RecordReader(column) as reader:
        yield ((reader.prompt(record, where), record) for where, record in _records(text, path, column))


def _records(text: TextIO, path: str | Path, column: str | None) -> Iterator[tuple[str, Any]]:
    name = display_name(path)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    require(
        not re.fullmatch(r"```\w*\s*", text.readline(100)),
        f"{name} opens with a Markdown fence. Remove its first and last line, the ones with ```.",
    )
    if suffix in (".csv", ".tsv"):
        return table_records(text, name, column, tsv=suffix == ".tsv")
    if suffix in (".json", ".jsonl", ".ndjson") or (looks_like_json(text) and (suffix != ".txt" or column)):
        return json_records(text, name, column)
    if column is not None or _opens_with_header(text, name):  # from a pipe, or a spreadsheet's "Unicode text"
        return table_records(text, name, column)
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
