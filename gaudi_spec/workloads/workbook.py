"""Excel workbooks, through openpyxl. Each cell is read as text."""

from __future__ import annotations

import datetime
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any

from gaudi_spec.errors import InputError, refusing, require
from gaudi_spec.host.extras import require_extra
from gaudi_spec.workloads import fields
from gaudi_spec.workloads.fields import as_text
from gaudi_spec.workloads.table import ROWS_SEARCHED, Cells, Header, header_among, refuse_headless, under_header
from gaudi_spec.workloads.text_file import check_size

logger = logging.getLogger(__name__)


def workbook_records(
    data: IO[bytes], name: str, column: str | None, sheet: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of the one sheet whose header names the prompt's column, unless `sheet` chooses."""
    with _reading(name):
        check_size(sum(member.file_size for member in zipfile.ZipFile(data).infolist()), name)
    require_extra("tables", "An Excel workbook", "openpyxl")
    import openpyxl

    with _reading(name):
        values, formulas = (openpyxl.load_workbook(data, read_only=True, data_only=only) for only in (True, False))
        titles = [one.title for one in values.worksheets if sheet is not None or one.sheet_state == "visible"]
        chosen = [title for title in titles if sheet is None or title.casefold() == sheet.casefold()]
        require(chosen, f"{name} has no sheet {sheet!r}. Give --prompt_sheet one of {fields.listing(titles)}.")

        def rows(title: str) -> Iterator[Cells]:
            return _rows(values[title], formulas[title], name)

        openings = {title: list(islice(_rows(values[title], None, name), ROWS_SEARCHED)) for title in chosen}
        headers = {title: at for title in chosen if (at := header_among(openings[title], column)) is not None}
        if not headers:
            for opening in filter(None, openings.values()):
                refuse_headless(name, max(opening, key=lambda row: row.width).cells, column)
            return
        require(len(headers) == 1, f"{name} has prompts in {fields.listing(headers)}. Choose with --prompt_sheet.")
        ((title, at),) = headers.items()
        if len(titles) > 1:
            logger.info("The prompts are from the sheet %r.", title)
        first = openings[title][at]
        header = Header("", first.line, [cell.strip() for cell in first.cells], at)
        below = ((f"{name}, row {row.line}", row.cells) for row in rows(title) if row.line > first.line)
        yield from under_header(name, header, below, column)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    with refusing(f"Cannot read {name} as a workbook", "Save it as .xlsx or CSV."), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that saving would lose
        yield


def _rows(values: Any, formulas: Any, name: str) -> Iterator[Cells]:
    """The rows that are not empty. With `formulas`, the same sheet uncomputed, one that lacks its value is refused."""
    for sheet in filter(None, (values, formulas)):
        sheet.reset_dimensions()  # some programs state them wrongly
    written = formulas.iter_rows() if formulas else None
    for number, row in enumerate(values.iter_rows(), 1):
        for cell, source in zip(row, next(written) if written else (), strict=False):
            if source.data_type == "f" and cell.value is None and cell.data_type != "str":
                raise InputError(
                    f"{name}, cell {source.coordinate}, has a formula that was never computed. "
                    "Open the workbook in a spreadsheet, and save it."
                )
        cells = [_text(cell) for cell in row]
        if any(map(str.strip, cells)):
            yield Cells(number, number, cells)


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return as_text(value.date())
    if not isinstance(value, int | float):
        return as_text(value)
    # Leading zeros, decimal places and per cent are in the format. No digit that it hides is dropped.
    form = re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or "")
    digits, places, per_cent = form.groups("") if form else ("", "", "")
    shown = str(value) if isinstance(value, int) and not per_cent else f"{value * (100 if per_cent else 1):.15g}"
    if "e" in shown:
        return shown + per_cent
    whole, _, fraction = shown.partition(".")
    fraction = fraction.ljust(len(places), "0")
    return whole.zfill(len(digits) + (value < 0)) + f".{fraction}" * bool(fraction) + per_cent
