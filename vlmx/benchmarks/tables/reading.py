"""Reading a table in any of its formats into rows that know their place in the file."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from vlmx.benchmarks.tables.cells import MAX_CELL_CHARS, BareNA, clean_text
from vlmx.benchmarks.tables.text_files import read_text, require_file, require_size
from vlmx.core.errors import UsageError

MAX_TABLE_BYTES = 256_000_000
MAX_TABLE_ROWS = 500_000
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_HEADER_WITHIN_ROWS = 50
_MAX_KEYS = 4
_SEPARATORS = ",\t;|"
_BARE_NA = re.compile(r"(?<![^,\t;|\n]) *NA(?![^,\t;|\n])")
_KEY = re.compile(r"key_\d")
_NOT_SPACE = re.compile(r"\S")

PlacedCells = tuple[str, Sequence[Any]]
"""A place in the file, and the cells there from left to right."""


@dataclass(frozen=True)
class TableRow:
    place: str
    """Such as `line 7`, for messages."""
    cells: dict[str, Any]
    """By column name, in lower case with underscores. Empty cells are left out."""
    fault: str | None = None
    """Why its cells cannot be trusted."""


def read_table(path: Path, required: Sequence[str], encoding: str | None = None) -> list[TableRow]:
    """The rows that are not empty. The `required` columns tell the header from a title above it."""
    require_file(path, MAX_TABLE_BYTES)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"{path} is not a known kind of table. Save it as one of: {', '.join(SUFFIXES)}.")
    if suffix in (".parquet", ".xlsx"):
        found = _read_parquet(path) if suffix == ".parquet" else _read_workbook(path, required)
    else:
        text = read_text(path, MAX_TABLE_BYTES, encoding, "benchmark.encoding")
        found = _read_json(path, text, required) if "json" in suffix else _read_delimited(path, text, required)
    rows = [row for row in found if row.cells or row.fault]
    if not rows:
        raise UsageError(f"{path} has no rows. Add one for each question.")
    return rows


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """`Clip start (s)` and `clipStartS` are both `clip_start_s`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", clean_text(heading))
    return "_".join(re.findall(r"[^\W_]+", words.lower()))


def _is_empty(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def _is_header(cells: Sequence[Any], required: Sequence[str]) -> bool:
    return set(required) <= {column_name(cell) for cell in cells if isinstance(cell, str) and len(cell) < 100}


def _require_row_count(path: Path, count: int) -> None:
    if count > MAX_TABLE_ROWS:
        raise UsageError(f"{path} has more than {MAX_TABLE_ROWS:,} rows, which is the limit. Split it.")


def _row(place: str, pairs: Iterable[tuple[Any, Any]]) -> TableRow:
    cells: dict[str, Any] = {}
    for heading, cell in pairs:
        name = "" if heading is None else column_name(str(heading))
        if name and not _is_empty(cell) and cells.setdefault(name, cell) != cell:
            return TableRow(place, cells, f"two columns are named {name}, and they differ. Keep one")
    return TableRow(place, cells)


def _header_index(lines: Sequence[PlacedCells], required: Sequence[str]) -> int | None:
    return next((n for n, (_, cells) in enumerate(lines[:_HEADER_WITHIN_ROWS]) if _is_header(cells, required)), None)


def _no_header(path: Path, required: Sequence[str]) -> UsageError:
    return UsageError(
        f"{path} has no header row with the columns {' and '.join(required)}. Add one above the rows, "
        "or give their names, as in 'benchmark.columns={video:clip,question:query}'."
    )


def _under_header(
    path: Path, lines: Sequence[PlacedCells], required: Sequence[str], is_text: bool
) -> Iterator[TableRow]:
    start = _header_index(lines, required)
    if start is None:
        raise _no_header(path, required)
    header, body = lines[start][1], lines[start + 1 :]
    _require_row_count(path, len(body))
    named_width = max(index for index, cell in enumerate(header, 1) if not _is_empty(cell))
    # A stray separator shifts the cells after it, even where only an empty one falls off the end.
    usual_width = max(len(header), min((len(cells) for _, cells in body), default=0) if len(body) > 1 else 0)
    for place, cells in body:
        if is_text and (len(cells) > usual_width or not all(map(_is_empty, cells[named_width:]))):
            fault = (
                f"it has {len(cells)} cells for {named_width} columns. "
                "Put quotation marks round any cell that holds the separator, such as a decimal comma"
            )
            yield TableRow(place, {}, fault)
        elif _is_header(cells, required):  # as where two files were joined
            header = cells
        else:
            yield _row(place, zip(header, cells, strict=False))


def _read_delimited(path: Path, text: str, required: Sequence[str]) -> Iterator[TableRow]:
    top = text.split("\n", _HEADER_WITHIN_ROWS)[:_HEADER_WITHIN_ROWS]
    fits = ((n, s) for n, line in enumerate(top) for s in _SEPARATORS if _is_header(line.split(s), required))
    skipped, separator = next(fits, (0, None))
    if separator is None:
        raise _no_header(path, required)
    below_title = text.split("\n", skipped)[-1]
    stream = io.StringIO(below_title)
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
    lines: list[PlacedCells] = []
    line, start = skipped + 1, 0
    usual_limit = csv.field_size_limit(MAX_CELL_CHARS)
    try:
        for cells in reader:
            if "".join(cells).strip():
                has_bare = "NA" in cells and _BARE_NA.search(below_title, start, stream.tell())
                lines.append((f"line {line}", [BareNA(c) if c == "NA" else c for c in cells] if has_bare else cells))
                _require_row_count(path, len(lines) - 1)
            line, start = skipped + reader.line_num + 1, stream.tell()
    except csv.Error as error:
        if "field limit" in str(error):
            is_quoted = below_title.count("\n", start, stream.tell()) > 1
            raise UsageError(
                f"{path}, line {line}: a cell has more than {MAX_CELL_CHARS:,} characters, which is the limit. "
                f"Shorten it{', or close its quotation marks' if is_quoted else ''}."
            ) from error
        raise UsageError(
            f"{path}, line {line}: its quotation marks do not pair up ({error}). "
            'Put a cell that holds one in quotation marks, and double it: "a ""b"" c".'
        ) from error
    finally:
        csv.field_size_limit(usual_limit)
    return _under_header(path, lines, required, is_text=True)


class _Object(dict[str, Any]):
    """A JSON object that remembers a repeated key, which `json` would drop."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _read_json(path: Path, text: str, required: Sequence[str]) -> Iterator[TableRow]:
    """One object a line, a list of objects, an object that holds such a list, or rows filed under keys."""
    _require_row_count(path, text.count(f'"{required[-1]}":'))  # far quicker than parsing, and seldom lower
    decoder = json.JSONDecoder(object_pairs_hook=_Object)
    records: list[tuple[str, Any]] = []
    start, end, line = 0, 0, 1
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            place, cause = getattr(error, "lineno", line), getattr(error, "msg", "too large or too deeply nested")
            raise UsageError(
                f"{path}, line {place}: this is not JSON ({cause}). Check quotes and commas; remove comments."
            ) from error
        if isinstance(value, dict) and not _is_header(list(value), required):
            lists = [held for held in value.values() if isinstance(held, list) and held and isinstance(held[0], dict)]
            is_wrapper = len(lists) == 1 and not any(_KEY.fullmatch(name) for name in required)
            value = lists[0] if is_wrapper else list(_filed_rows(value, required[-1])) or value
        if isinstance(value, list):
            records += [(f"row {number}", row) for number, row in enumerate(value, len(records) + 1)]
        else:
            records.append((f"line {line}", value))
        _require_row_count(path, len(records))
    for where, record in records:
        if isinstance(record, _Object):
            yield _row(where, record.pairs)
        else:
            yield TableRow(where, {}, f"it is not an object. Give each row {' and '.join(required)}")


def _filed_rows(index: Any, question: str, keys: tuple[str, ...] = ()) -> Iterator[Any]:
    """The keys above a row become its columns `key_1`, `key_2`, ... It yields nothing for an object that is a row."""
    if not keys and not all(isinstance(held, list | dict) for held in index.values()):
        return
    for key, held in index.pairs:
        path = (*keys, key)
        if isinstance(held, _Object) and len(path) < _MAX_KEYS and not _is_header(list(held), [question]):
            yield from _filed_rows(held, question, path)
            continue
        above = [(f"key_{depth}", name) for depth, name in enumerate(path, 1)]
        for row in held if isinstance(held, list) else [held]:
            yield _Object([*above, *row.pairs]) if isinstance(row, _Object) else row


def _read_parquet(path: Path) -> Iterator[TableRow]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _require_row_count(path, file.metadata.num_rows)
            unpacked = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            require_size(path, unpacked, MAX_TABLE_BYTES)
            table = file.read()
        columns = [column.to_pylist() for column in table.columns]
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{path} is not a readable Parquet file ({error}). Save it again.") from error
    for number, cells in enumerate(zip(*columns, strict=True), 1):
        yield _row(f"row {number}", zip(table.column_names, cells, strict=True))


def _read_workbook(path: Path, required: Sequence[str]) -> Iterator[TableRow]:
    from vlmx.benchmarks.tables.workbook import read_sheets

    sheets = {name: lines for name, lines in read_sheets(path).items() if _header_index(lines, required) is not None}
    if len(sheets) > 1:
        raise UsageError(f"{path} has a table on each of the sheets {', '.join(sheets)}. Keep one a file.")
    return _under_header(path, list(itertools.chain(*sheets.values())), required, is_text=False)
