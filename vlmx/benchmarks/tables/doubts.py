"""Warnings on a table that reads one way, and may have been meant another."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from vlmx.benchmarks.tables.cells import BareNA, as_text
from vlmx.benchmarks.tables.reading import TableRow
from vlmx.core.records import Item

logger = logging.getLogger(__name__)

_NEVER_NA = ("pair_id", "clip_start_s", "clip_end_s", "fps", "subtitles")


def without_missing_values(rows: Sequence[TableRow], option_columns: Sequence[str], table_name: str) -> list[TableRow]:
    """R writes an empty cell as a bare NA. In an option it may be the text, so there it stays."""
    kept, doubtful = [], []
    emptied: dict[str, None] = {}
    for row in rows:
        missing = dict.fromkeys(column for column in _NEVER_NA if isinstance(row.cells.get(column), BareNA))
        kept.append(replace(row, cells={k: v for k, v in row.cells.items() if k not in missing}) if missing else row)
        emptied |= missing
        options = [row.cells[column] for column in option_columns if column in row.cells]
        if options and isinstance(options[-1], BareNA):
            doubtful.append(row.place)
    if emptied:
        logger.warning("%s: a bare NA in %s is read as an empty cell, as R means it.", table_name, ", ".join(emptied))
    if doubtful:
        logger.warning(
            "%s: the last option of %d row(s), first at %s, is a bare NA, which the model is shown as an option. If it "
            'stands for none, clear it (in R, write with na = ""); if it is meant, put it in quotation marks.',
            *(table_name, len(doubtful), doubtful[0]),
        )
    return kept


def warn_if_answers_may_be_positions(read: Sequence[tuple[TableRow, Item]], table_name: str) -> None:
    """Only where every answer of the table fits both readings, and they disagree."""
    answers = []
    for row, item in read:
        if not item.options or "answer_index" in row.cells or not (text := as_text(row.cells["answer"])).isdecimal():
            return
        answers.append((float(text), row, item))
    for first in (0, 1):
        differing = [(number, row) for number, row, item in answers if number - first != item.answer_index]
        if differing and all(0 <= number - first < len(item.options) for number, _, item in answers):
            number, row = differing[0]
            logger.warning(
                "%s: each answer is read as an option's text, but could be a position counted from %d, which changes "
                "%d row(s), such as the %g of %s. For positions, use the column answer_index, counted from 0.",
                *(table_name, first, len(differing), number, row.place),
            )
            return
