"""Turning one row of a custom table into an item. A fault raises `ValueError`, naming the column and the remedy."""

import os
import re
import string
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from vlmx.benchmarks.tables.cells import DecimalMark, as_list, as_number, as_seconds, as_text
from vlmx.core.records import Clip, Interval, Item

LETTERS = string.ascii_lowercase
REQUIRED = ("video", "question")
NUMBERS = ("start_s", "end_s", "clip_start_s", "clip_end_s", "fps")
COLUMNS = (
    *REQUIRED,
    *NUMBERS,
    "intervals_s",
    "options",
    "answer",
    "answer_index",
    "id",
    "group",
    "pair_id",
    "subtitles",
)
_Value = TypeVar("_Value")


@dataclass(frozen=True, kw_only=True)
class RowReader:
    """Holds what the rows of one table share."""

    folder: Path
    option_columns: Sequence[str]
    mark: DecimalMark | None

    def item(self, cells: Mapping[str, Any], number: int) -> Item:
        written = read_cell(cells, "video", _local_path)
        question = read_cell(cells, "question", as_text)
        options = self._options(cells)
        if options and ("start_s" in cells or "end_s" in cells):
            raise ValueError("it has options and also start_s or end_s. For a window, use clip_start_s and clip_end_s")
        if not options and {"start_s", "end_s", "intervals_s"}.isdisjoint(cells):
            raise ValueError("it has no options (a list, or columns A, B, ...), and no start_s and end_s. Add either")
        intervals_s: tuple[Interval, ...] = () if options else self._intervals(cells)
        path = _on_disk(self.folder, written)
        relative = Path(os.path.normpath(path))
        relative = relative.relative_to(self.folder) if relative.is_relative_to(self.folder) else Path(written)
        return Item(
            item_id=read_cell(cells, "id", as_text) if "id" in cells else f"row-{number}",
            clip=self._clip(cells, path),
            question=question,
            options=_without_letters(options),
            answer_index=_answer_index(cells, options) if options else None,
            interval_s=None if options else intervals_s[0],
            other_intervals_s=intervals_s[1:],
            group=read_cell(cells, "group", as_text) if "group" in cells else "all",
            video_id=unicodedata.normalize("NFC", os.path.normpath(relative).replace("\\", "/")),
            pair_id=read_cell(cells, "pair_id", as_text) if "pair_id" in cells else None,
            extra={"subtitles": read_cell(cells, "subtitles", self._subtitles_file)} if "subtitles" in cells else {},
        )

    def _subtitles_file(self, cell: Any) -> str:
        path = _on_disk(self.folder, cell.strip() if isinstance(cell, str) else as_text(cell))
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            raise ValueError(
                "is not a file. Give the path of an .srt or .vtt file, from the table's folder, "
                "or name the column note_subtitles to have it ignored"
            )
        return str(path)

    def _options(self, cells: Mapping[str, Any]) -> tuple[str, ...]:
        filled = [column for column in self.option_columns if column in cells]
        if "options" in cells and filled:
            raise ValueError("it has both options and columns A, B, ... Keep one of the two")
        if "options" in cells:
            return read_cell(cells, "options", _as_options)
        last = LETTERS.index(filled[-1]) + 1 if filled else 0
        return tuple(read_cell(cells, column, as_text) for column in LETTERS[:last])

    def _seconds(self, cells: Mapping[str, Any], column: str) -> float:
        return read_cell(cells, column, lambda cell: as_seconds(cell, self.mark))

    def _intervals(self, cells: Mapping[str, Any]) -> tuple[Interval, ...]:
        if "intervals_s" in cells:
            if "start_s" in cells or "end_s" in cells:
                raise ValueError("it has both intervals_s and start_s or end_s. Keep one of the two")
            return read_cell(cells, "intervals_s", self._as_intervals)
        start_s, end_s = self._seconds(cells, "start_s"), self._seconds(cells, "end_s")
        _require_order(start_s, end_s, "")
        return ((start_s, end_s),)

    def _as_intervals(self, cell: Any) -> tuple[Interval, ...]:
        try:
            listed = as_list(cell)
            pairs = listed if listed and isinstance(listed[0], list | tuple) else [listed]
            ends = map(as_list, pairs)
            intervals_s = tuple((as_seconds(start, self.mark), as_seconds(end, self.mark)) for start, end in ends)
        except ValueError:
            raise ValueError("is not a list of starts and ends. Write it like [[0, 16], [40, 52.5]]") from None
        if any(end_s <= start_s for start_s, end_s in intervals_s):
            raise ValueError("holds an end that is not after its start. Correct it")
        return intervals_s

    def _clip(self, cells: Mapping[str, Any], path: Path) -> Clip:
        start_s, end_s = (self._seconds(cells, key) if key in cells else None for key in ("clip_start_s", "clip_end_s"))
        if end_s is not None:
            _require_order(start_s or 0.0, end_s, "clip_")
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            return Clip(path, start_s, end_s)
        fps = read_cell(cells, "fps", lambda cell: as_number(cell, self.mark)) if "fps" in cells else 0
        if fps == 0:
            raise ValueError(f"{path.name} is a folder of pictures. Give its frame rate, above 0, in the column fps")
        return Clip(path, start_s, end_s, fps)


def read_cell(cells: Mapping[str, Any], column: str, parse: Callable[[Any], _Value]) -> _Value:
    name = column.upper() if len(column) == 1 else column
    if column not in cells:
        raise ValueError(f"{name} is missing or empty. Fill it in")
    try:
        return parse(cells[column])
    except ValueError as error:
        shown = f" {str(cells[column])[:60]!r}" if str(cells[column]) else ""
        raise ValueError(f"{name}{shown} {error}") from None


def _require_order(start_s: float, end_s: float, prefix: str) -> None:
    if end_s <= start_s:
        raise ValueError(f"{prefix}end_s ({end_s:g}) is not after {prefix}start_s ({start_s:g}). Correct one of them")


def _local_path(cell: Any) -> str:
    if re.match(r"[a-z][a-z0-9+.-]+://", as_text(cell), re.IGNORECASE):
        raise ValueError("is a URL. Download the video, and give the path of the file")
    if any(len(part.encode()) > 255 for part in re.split(r"[/\\]", as_text(cell))):
        raise ValueError("is too long for a file's name. Give the path of the video")
    return cell.strip() if isinstance(cell, str) else as_text(cell)


def _on_disk(folder: Path, written: str) -> Path:
    """The table may come from Windows, and its accents may be stored otherwise than the disk's."""
    slashed = os.path.expanduser(written.replace("\\", "/"))  # noqa: PTH111 (Path.expanduser raises on ~nobody)
    spellings = (unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    found = (folder / name for name in dict.fromkeys((written, *spellings)) if os.path.exists(folder / name))  # noqa: PTH110
    return next(found, folder / spellings[0])


def _as_options(cell: Any) -> tuple[str, ...]:
    if isinstance(cell, dict) and sorted(key.lower() for key in cell) == list(LETTERS[: len(cell)]):
        cell = [cell[key] for key in sorted(cell, key=str.lower)]
    listed = as_list(cell)
    if not 1 <= len(listed) <= len(LETTERS):
        raise ValueError(f"holds {len(listed)} options. Give from 1 to {len(LETTERS)}")
    try:
        return tuple(map(as_text, listed))
    except ValueError as error:
        raise ValueError(f"holds an option that {error}") from None


def _without_letters(options: Sequence[str]) -> tuple[str, ...]:
    """The prompt adds the letters, so options that all bring their own lose them."""
    bare = [re.fullmatch(rf"\(?{LETTERS[n].upper()}[.):] +(.+)", text, re.DOTALL) for n, text in enumerate(options)]
    return tuple(found[1] for found in bare if found) if all(bare) else tuple(options)


def _answer_index(cells: Mapping[str, Any], options: Sequence[str]) -> int:
    def as_index(cell: Any) -> int:
        if (number := as_number(cell)) not in range(len(options)):
            raise ValueError(f"is not from 0 to {len(options) - 1}. Count the options from 0")
        return int(number)

    def as_only_reading(cell: Any) -> int:
        first, *others = sorted(_readings(cell, options))
        if others:
            either = " or ".join(LETTERS[index].upper() for index in (first, *others))
            raise ValueError(f"could mean option {either}. Give answer_index, counted from 0")
        return first

    if "answer_index" not in cells:
        return read_cell(cells, "answer", as_only_reading)
    index = read_cell(cells, "answer_index", as_index)
    if "answer" in cells and index not in read_cell(cells, "answer", lambda cell: _readings(cell, options)):
        raise ValueError(f"answer_index {index}, counted from 0, is another option than answer. Correct one of them")
    return index


def _readings(cell: Any, options: Sequence[str]) -> set[int]:
    """Every option that an answer can mean, by its letter or by its text."""
    answer = as_text(cell)
    spellings = list(enumerate(zip(options, _without_letters(options), strict=True)))
    exact = {index for index, texts in spellings if answer in texts}
    readings = exact or {index for index, texts in spellings if answer.casefold() in map(str.casefold, texts)}
    letter = re.fullmatch(r"\(?([a-z])[.)]?", unicodedata.normalize("NFKC", answer).lower())
    if letter and LETTERS.index(letter[1]) < len(options):
        readings.add(LETTERS.index(letter[1]))
    if not readings and (both := re.fullmatch(r"\(?([A-Za-z])[.):] +(.+)", answer, re.DOTALL)):
        index = LETTERS.index(both[1].lower())
        if index >= len(options) or both[2].casefold() not in map(str.casefold, spellings[index][1]):
            raise ValueError(f"has the letter {both[1].upper()}, but not that option's text. Correct one of them")
        readings.add(index)
    if not readings:
        last = LETTERS[len(options) - 1].upper()
        raise ValueError(f"is neither a letter from A to {last} nor an option's text. For a position, use answer_index")
    return readings
