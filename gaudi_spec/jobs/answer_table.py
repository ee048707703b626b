"""--output_file: the input's rows in their order, each with its answer, as CSV, Excel, Parquet or JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, BinaryIO

from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import require
from gaudi_spec.host.extras import require_extra
from gaudi_spec.jobs.journal import encode_json
from gaudi_spec.jobs.outcome import Generation
from gaudi_spec.workloads.fields import as_text
from gaudi_spec.workloads.prompt_set import InputRow, PromptSet

logger = logging.getLogger(__name__)

_MOST_PROPERTIES = 256  # a schema may leave the names free; the whole JSON is in the answer's own column
_EXCEL_CELL, _EXCEL_ROWS, _EXCEL_COLUMNS = 32_767, 2**20, 2**14
_EXACT = 10**15  # Excel rounds larger whole numbers
_PARQUET_BATCH = 1024

_Kinds = dict[str, set[type]]  # each column's name, and the types of its values; none for text
_Cells = Iterable[list[Any]]


def check_format(path: Path, sequences: int) -> None:
    suffix = path.suffix.lower()
    require(suffix in _WRITERS, f"--output_file {path} must end in one of {', '.join(_WRITERS)}.")
    if library := {".xlsx": "openpyxl", ".parquet": "pyarrow"}.get(suffix):
        require_extra("tables", f"--output_file {path}", library)
    fits = suffix != ".xlsx" or sequences < _EXCEL_ROWS
    require(fits, f"A workbook holds {_EXCEL_ROWS - 1:,} rows. Give an --output_file that ends in .csv or .parquet.")


def write_table(
    file: BinaryIO, suffix: str, rows: PromptSet, generations: Callable[[], Iterable[Generation]], settings: Settings
) -> None:
    """It reads the records twice, first for the columns, and never holds them in memory."""

    def records() -> Iterator[tuple[InputRow, dict[str, Any]]]:
        for row, (_, answers) in zip(rows, groupby(generations(), key=lambda one: one.index), strict=True):
            parsed = settings.json_schema is not None or row.line is not None
            yield from ((row, _answer(one, parsed)) for one in answers)

    own: dict[str, None] = {}
    kinds: _Kinds = defaultdict(set)
    for row, answer in records():
        own |= dict.fromkeys(row.fields)
        for name, value in answer.items():
            if name in kinds or (len(kinds) < _MOST_PROPERTIES and (value or name.startswith("answer."))):
                kinds[name] |= _kinds_of(value)
    properties = [name for name in kinds if name.startswith("answer.")]
    ours = ["sample"] * ("sample" in kinds) + ["answer", *properties]
    ours += [name for name in ("reasoning", "tool_calls") if name in kinds] + ["finish_reason", "error"]
    # The input may have a reference answer, or be an earlier run's table. Spreadsheets ignore a name's case.
    taken, prefix = {name.casefold() for name in own}, ""
    while any((prefix + name).casefold() in taken for name in ours):
        prefix += "model_"
    columns: _Kinds = {name: set() for name in own} | {prefix + name: kinds[name] for name in ours}
    cells = ([*map(row.fields.get, own), *map(answer.get, ours)] for row, answer in records())
    _WRITERS[suffix.lower()](file, columns, cells)


def _kinds_of(value: Any) -> set[type]:
    if value is None:
        return set()
    return {str if isinstance(value, int) and abs(value) >= _EXACT else type(value)}


def _answer(generation: Generation, parsed: bool) -> dict[str, Any]:
    answer = {name: getattr(generation, name) for name in ("sample", "reasoning", "finish_reason", "error")}
    answer |= {"answer": generation.text, "tool_calls": generation.tool_calls or None}
    if parsed and generation.text.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            answer |= {f"answer.{name}": value for name, value in json.loads(generation.text).items()}
    return answer


def _text(value: Any) -> str:
    """Half a surrogate pair, which a bad prompt may hold, comes out as its escape."""
    return as_text(value).encode(errors="backslashreplace").decode()


def _json_lines(file: BinaryIO, columns: _Kinds, rows: _Cells) -> None:
    file.writelines(encode_json(dict(zip(columns, cells, strict=True))) + b"\n" for cells in rows)


def _csv(file: BinaryIO, columns: _Kinds, rows: _Cells, separator: str = ",") -> None:
    def guarded(value: Any) -> str:
        """A spreadsheet takes a cell that starts like a formula for one, quoted or not. An apostrophe stops that."""
        text = _text(value).replace("\0", "\\0")
        formula = re.match(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]", text)
        return f"'{text}" if formula and not re.fullmatch(r"[+-]\d*[.,]?\d+([eE][+-]?\d+)?", text) else text

    text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # without the mark, Excel misreads UTF-8
    # Every cell is quoted, or a spreadsheet that splits at semicolons would find a formula in the middle of one.
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL)
    writer.writerow(map(guarded, columns))
    writer.writerows(map(guarded, cells) for cells in rows)
    text.detach()


def _workbook(file: BinaryIO, columns: _Kinds, rows: _Cells) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    require(len(columns) <= _EXCEL_COLUMNS, "The table has too many columns for Excel. Choose another --output_file.")
    book = Workbook(write_only=True)
    sheet, shortened = book.create_sheet("Answers"), 0

    def cell(value: Any, kinds: set[type]) -> Any:
        nonlocal shortened
        if kinds and isinstance(value, int | float) and abs(value) < _EXACT:
            return value
        # Excel's own escape, for what XML cannot hold and for text that looks like that escape.
        unfit = r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)"
        text = re.sub(unfit, lambda match: f"_x{ord(match[0]):04X}_", _text(value))
        if len(units := text.encode("utf-16-le")) > 2 * _EXCEL_CELL:
            shortened, mark = shortened + 1, " [cut to fit a cell]"
            text = units[: 2 * (_EXCEL_CELL - len(mark))].decode("utf-16-le", "ignore") + mark
        made = WriteOnlyCell(sheet, text)
        made.data_type = "s"  # the library would take "=..." for a formula, and "#N/A" for an error
        return made if text else None

    sheet.freeze_panes = "A2"
    sheet.append([cell(name, set()) for name in columns])
    for cells in rows:
        sheet.append(list(map(cell, cells, columns.values())))
    book.save(file)
    if shortened:
        logger.warning("%d cells are too long for Excel. For all of them, use another --output_file format.", shortened)


def _parquet(file: BinaryIO, columns: _Kinds, rows: _Cells) -> None:
    """A column of the answers is typed if all its values agree. Any other is text."""
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    types: dict[tuple[type, ...], Any] = {(bool,): pyarrow.bool_(), (int,): pyarrow.int64()}
    types[float,] = types[float, int] = pyarrow.float64()
    named = {_text(name): types.get(tuple(sorted(kinds, key=str)), pyarrow.string()) for name, kinds in columns.items()}
    schema, pending = pyarrow.schema(named), iter(rows)
    with ParquetWriter(file, schema) as writer:
        while batch := list(islice(pending, _PARQUET_BATCH)):
            arrays = [
                [one if one is None or kind != pyarrow.string() else _text(one) for one in values]
                for values, kind in zip(zip(*batch, strict=True), schema.types, strict=True)
            ]
            writer.write_table(pyarrow.table(arrays, schema=schema))


_WRITERS: dict[str, Callable[[BinaryIO, _Kinds, _Cells], None]] = {
    ".csv": _csv,
    ".tsv": partial(_csv, separator="\t"),
    ".xlsx": _workbook,
    ".parquet": _parquet,
    ".jsonl": _json_lines,
}
