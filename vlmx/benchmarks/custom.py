"""A user's own benchmark: one table, with the videos beside it."""

import difflib
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from vlmx.benchmarks.prompts import choice_prompt, grounding_prompt, subtitles_heading
from vlmx.benchmarks.subtitles import cues_in, on_screen
from vlmx.benchmarks.tables.cells import decimal_mark
from vlmx.benchmarks.tables.custom_rows import LETTERS, RowReader
from vlmx.benchmarks.tables.reading import TableRow, read_table
from vlmx.core.declared import Operational
from vlmx.core.errors import UsageError
from vlmx.core.protocols import Benchmark, BenchmarkInfo
from vlmx.core.records import Item, Prompt, View

logger = logging.getLogger(__name__)

_REQUIRED = ("video", "question")
_NUMBERS = ("start_s", "end_s", "clip_start_s", "clip_end_s", "fps")
_COLUMNS = (*_REQUIRED, *_NUMBERS, "options", "answer", "answer_index", "id", "group", "pair_id", "subtitles")
_ALWAYS_OPTIONS = "abcdef"  # a later letter is an option only if it follows one, since x or n may be anything


class Custom(Benchmark):
    """docs/custom-benchmark.md describes the table."""

    def __init__(self, path: Operational[Path], encoding: str | None = None) -> None:
        try:
            b"\0\0\0\0".decode(encoding or "utf-8")
        except (LookupError, ValueError):
            raise UsageError(f"benchmark.encoding={encoding} is not known. Give one such as cp1251.") from None
        self.path = Path(path).expanduser().absolute()
        self.encoding = encoding

    def info(self) -> BenchmarkInfo:
        if not self._items[0].options:
            return BenchmarkInfo(name="custom", task="grounding", headline="miou")
        is_paired = all(item.pair_id is not None for item in self._items)
        return BenchmarkInfo(name="custom", headline="pair_accuracy" if is_paired else "accuracy")

    def items(self) -> Sequence[Item]:
        return self._items

    def prompt(self, item: Item, view: View) -> Prompt:
        if item.options:
            own = choice_prompt(item.question, item.options)
        else:
            own = grounding_prompt(item.question, view.duration_s)
        return Prompt(subtitles_heading(_spoken(item, view)) + own.text)

    def template_fields(self) -> Mapping[str, Callable[[Item, View], str | None]]:
        return {"subtitles": _spoken} if any("subtitles" in item.extra for item in self._items) else {}

    def missing_video_remedy(self, item: Item) -> str:
        return f"Put the file there, or correct its path in {self.path.name}; paths start from the table's folder."

    @cached_property
    def _items(self) -> tuple[Item, ...]:
        rows = read_table(self.path, _REQUIRED, self.encoding)
        reader = RowReader(
            folder=Path(os.path.realpath(self.path.parent)),
            option_columns=self._check_columns(rows),
            mark=decimal_mark(row.cells.get(column) for row in rows for column in _NUMBERS),
        )
        items = []
        for number, row in enumerate(rows, 1):
            try:
                items.append(reader.item(row.cells, number))
            except ValueError as error:
                raise self._refusal(row, str(error)) from None
        self._check_together(rows, items)
        return tuple(items)

    def _refusal(self, row: TableRow, cause: str) -> UsageError:
        return UsageError(f"{self.path}, {row.place}: {cause}.")

    def _check_columns(self, rows: Sequence[TableRow]) -> list[str]:
        """Returns those that hold options. A misspelt optional column would otherwise change results unseen."""
        columns = {column: row for row in reversed(rows) for column in row.cells}
        options: list[str] = []
        for before, letter in zip(f" {LETTERS}", LETTERS, strict=False):
            if letter in columns and (letter in _ALWAYS_OPTIONS or before in options):
                options.append(letter)
        unknown = sorted(set(columns) - {*_COLUMNS, *options})
        for column in unknown:
            meant = _likely_meant(column, is_choice=bool(options) or "options" in columns)
            if meant and meant not in columns[column].cells:
                cause = f"the column {column} is not known. Name it {meant}, or note_{column} to have it ignored"
                raise self._refusal(columns[column], cause)
        if unknown:
            logger.warning("%s: these columns are not used: %s.", self.path.name, ", ".join(unknown))
        return options

    def _check_together(self, rows: Sequence[TableRow], items: Sequence[Item]) -> None:
        pair_sizes = Counter(item.pair_id for item in items)
        row_of: dict[str, TableRow] = {}
        spelling_of: dict[str, str] = {}
        for row, item in zip(rows, items, strict=True):
            if bool(item.options) != bool(items[0].options):
                raise self._refusal(row, "the table mixes choice and grounding questions. Keep one kind a table")
            if (first := row_of.setdefault(item.item_id, row)) is not row:
                raise self._refusal(row, f"the id {item.item_id} is also that of {first.place}. Give each its own")
            if item.pair_id is not None and pair_sizes[item.pair_id] == 1:
                raise self._refusal(row, f"no other row has the pair_id {item.pair_id}. Add its partner, or clear it")
            plain = " ".join(unicodedata.normalize("NFKC", item.group).casefold().split()).rstrip(".")
            if (other := spelling_of.setdefault(plain, item.group)) != item.group:
                raise self._refusal(row, f"the group {item.group!r} is spelt {other!r} above. Spell them alike")
        if 0 < (count := sum("group" not in row.cells for row in rows)) < len(rows):
            logger.warning("%s: %d row(s) have no group, so they form the group `all`.", self.path.name, count)


def _spoken(item: Item, view: View) -> str | None:
    path = item.extra.get("subtitles")
    return None if path is None else on_screen(cues_in(Path(path)), view.frame_times_s)


def _likely_meant(column: str, is_choice: bool) -> str | None:
    """The optional column, among those that change scores, which this one looks like."""
    if bound := re.fullmatch(r"(clip_?)?(start|end)_?(s|secs?|seconds|time)?", column):
        return f"{'clip_' if is_choice or bound[1] else ''}{bound[2]}_s"
    close = difflib.get_close_matches(column, ("clip_start_s", "clip_end_s", "pair_id", "subtitles"), n=1, cutoff=0.85)
    return close[0] if close and not column.startswith("note_") else None
