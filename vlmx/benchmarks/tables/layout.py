"""Bringing someone else's table to the columns that vlmx reads."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vlmx.benchmarks.tables.cells import as_text
from vlmx.benchmarks.tables.custom_rows import COLUMNS, LETTERS, REQUIRED, read_cell
from vlmx.benchmarks.tables.reading import TableRow, column_name
from vlmx.core.checks import require_choice, suggestion
from vlmx.core.errors import UsageError

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_HUB_FILE = re.compile(r"^https?://[^/]+/datasets/[^/]+/[^/]+/resolve/[^/]+/")
_OPTION_HEADING = re.compile(r"(?:option|choice)_([a-z])")


class Layout:
    """`benchmark.columns`, `benchmark.video_template` and `benchmark.breakdowns`, by the names that rows use."""

    def __init__(
        self, columns: Mapping[str, str | Sequence[str]], video_template: str | None, breakdowns: Sequence[str]
    ) -> None:
        self.theirs: dict[str, str] = {}
        for ours, theirs in columns.items():
            name = column_name(ours)
            if len(name) != 1:
                require_choice("benchmark.columns", name, COLUMNS)
            if isinstance(theirs, str):
                self.theirs[name] = column_name(theirs)
            elif name == "options" and len(theirs) <= len(LETTERS):
                self.theirs |= dict(zip(LETTERS, map(column_name, theirs), strict=False))
            else:
                raise UsageError(f"benchmark.columns gives {ours} a list. Only options takes one, of up to 26 columns.")
        self.video_template = video_template
        self.placeholders = [column_name(name) for name in _PLACEHOLDER.findall(video_template or "")]
        if video_template is not None and not self.placeholders:
            raise UsageError(f"benchmark.video_template={video_template} names no column. Write videos/{{video}}.mp4.")
        self.breakdowns = [column_name(name) for name in breakdowns]

    @property
    def required(self) -> list[str]:
        """The table's own names for the columns that mark its header."""
        video, question = REQUIRED
        return [self.theirs.get(name, name) for name in (*(self.placeholders[:1] or [video]), question)]

    def renamed(self, rows: Sequence[TableRow], table_name: str) -> list[TableRow]:
        """A column that stands for one of ours no longer counts under its own name."""
        held = dict.fromkeys(column for row in rows for column in row.cells)
        theirs = self.theirs
        if {"options", "a"}.isdisjoint([*held, *theirs]):
            theirs = {found[1]: found[0] for found in map(_OPTION_HEADING.fullmatch, held) if found} | theirs
        _require_held("columns", self.theirs.values(), held, table_name)
        _require_held("video_template", self.placeholders, [*held, *theirs], table_name)
        _require_held("breakdowns", self.breakdowns, [*held, *theirs], table_name)
        taken = {*theirs, *theirs.values()} - ({*self.placeholders, *self.breakdowns} - {*COLUMNS, *theirs})

        def cells_of(row: TableRow) -> dict[str, Any]:
            cells = {column: cell for column, cell in row.cells.items() if column not in taken}
            return cells | {ours: row.cells[column] for ours, column in theirs.items() if column in row.cells}

        return [replace(row, cells=cells_of(row)) for row in rows] if theirs else list(rows)

    def completed(self, cells: Mapping[str, Any]) -> Mapping[str, Any]:
        """With the video's path, and with the options apart from a question that lists them. Raises `ValueError`."""
        if "options" in self.theirs and self.theirs["options"] == self.theirs.get("question", "question"):
            cells = {**cells, **read_cell(cells, "options", _question_and_options)}
        if self.video_template is None:
            return cells

        def filled(placeholder: re.Match[str]) -> str:
            return _HUB_FILE.sub("", read_cell(cells, column_name(placeholder[1]), as_text))

        return {**cells, "video": _PLACEHOLDER.sub(filled, self.video_template)}

    def tags(self, cells: Mapping[str, Any]) -> dict[str, str]:
        return {name: read_cell(cells, name, as_text) for name in self.breakdowns if name in cells}


def _require_held(key: str, names: Collection[str], held: Collection[str], table_name: str) -> None:
    for name in names:
        if name not in held:
            raise UsageError(
                f"benchmark.{key} names the column {name}, which is absent or empty in {table_name}."
                f"{suggestion(name, held)} It has: {', '.join(held)}."
            )


def _question_and_options(cell: Any) -> dict[str, Any]:
    question, *parts = re.split(r"\n\s*\(?([A-Z])[.):] +", as_text(cell))
    if len(parts) < 4 or not LETTERS.upper().startswith("".join(parts[::2])):
        raise ValueError("does not end in its options. Put each on a line of its own, after A., B., ...")
    return {"question": question, "options": parts[1::2]}
