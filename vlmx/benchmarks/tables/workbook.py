"""Reading an xlsx file's cells as its author saw them."""

import datetime
import re
import warnings
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import openpyxl

from vlmx.benchmarks.tables.cells import ShownNumber, Unreadable
from vlmx.benchmarks.tables.number_formats import shown_text
from vlmx.benchmarks.tables.text_files import require_size
from vlmx.core.errors import UsageError

MAX_UNPACKED_BYTES = 128_000_000
_MAX_COLUMNS = 1000


def read_sheets(path: Path) -> dict[str, list[tuple[str, list[Any]]]]:
    """Each sheet's rows that hold anything, with their places."""
    try:
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()), MAX_UNPACKED_BYTES)
            sheets = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
            has_formulas = any(re.search(rb"<(\w+:)?f[ >]", sheet) for sheet in sheets)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            values = openpyxl.load_workbook(path, data_only=True)
            formulas = openpyxl.load_workbook(path) if has_formulas else values
    except UsageError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
        raise UsageError(f"{path} is not a readable xlsx file ({error}). Save it again, without a password.") from error
    return {sheet.title: _lines(sheet, formulas[sheet.title]) for sheet in values.worksheets}


def _lines(sheet: Any, formulas: Any) -> list[tuple[str, list[Any]]]:
    rows: dict[int, dict[int, Any]] = defaultdict(dict)
    # `iter_rows` would make a billion cells for a sheet with one formatted in its far corner.
    for (row, column), cell in sheet._cells.items():
        if column > _MAX_COLUMNS:
            continue
        if cell.value is not None:
            rows[row][column] = _value(cell)
        elif cell.data_type == "n" and formulas.cell(row, column).data_type == "f":
            rows[row][column] = Unreadable("is a formula with no result. Open the file in a spreadsheet and save it")
    for merged in sheet.merged_cells.ranges:
        top = rows.get(merged.min_row, {}).get(merged.min_col)
        for row in range(merged.min_row + 1, merged.max_row + 1):
            if row in rows:
                rows[row][merged.min_col] = top
    return [
        (f"row {row}", [cells.get(column) for column in range(1, max(cells) + 1)])
        for row, cells in sorted(rows.items())
    ]


def _value(cell: Any) -> Any:
    value, shown_as = cell.value, cell.number_format.lower()
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        # A spreadsheet takes a typed 1:05, or 25:30, for hours and minutes.
        hours = value.total_seconds() / 3600
        if "s" not in shown_as or hours >= 24 or (hours >= 1 and not re.search(r"h|\[", shown_as)):
            return Unreadable(f"is held as {value} (h:mm:ss), which may not be meant. Write seconds, or all of 0:01:05")
    elif type(value) in (int, float) and shown_as not in ("general", "@"):
        unknown = (
            f"(cell {cell.coordinate}) has the number format {cell.number_format}. Type it as text, as it is shown"
        )
        return ShownNumber(value, shown_text(value, cell.number_format) or Unreadable(unknown))
    return value
