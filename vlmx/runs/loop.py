"""The loop: chunks of clips in, rows appended as they finish."""

import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vlmx.core.checks import require_range
from vlmx.core.records import Row
from vlmx.runs.clip_rows import ClipItems, Examiner
from vlmx.runs.folder.files import RESULTS, SUMMARY, write_json
from vlmx.runs.folder.record import RunRecord
from vlmx.runs.folder.results_file import encode_row
from vlmx.runs.folder.summary import summarise
from vlmx.scoring.tally import Tally

logger = logging.getLogger(__name__)

STOP_FILE, ERROR_STREAK, INTERRUPTED = "stop_file", "error_streak", "interrupted"
_PROGRESS_IN_A_LOG: dict[str, Any] = {"delay": 30, "mininterval": 30, "bar_format": "{l_bar}{bar}{r_bar}\n"}


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a run is carried out. None of it can change a row."""

    chunk_size: int = 32
    stop_file: Path | None = None
    max_error_streak: int = 20
    allow_dirty: bool = False
    allow_missing: bool = False

    def __post_init__(self) -> None:
        if self.stop_file is not None:
            object.__setattr__(self, "stop_file", Path(self.stop_file).expanduser())
        require_range("chunk_size", self.chunk_size, 1)
        require_range("max_error_streak", self.max_error_streak, 1)


def work_through(
    examiner: Examiner,
    clips: Sequence[ClipItems],
    *,
    folder: Path,
    record: RunRecord,
    tally: Tally,
    options: RunOptions,
    threads: int,
    failed_before: set[str],
) -> str | None:
    """Returns why the run stopped early, if it did."""
    streak = _Streak(failed_before)
    to_do = sum(len(items) for _, items in clips)
    progress = tqdm(
        total=record.n_planned,
        initial=record.n_planned - to_do,
        unit="item",
        smoothing=0,  # a clip's first question is far slower than its others
        leave=False,
        **({} if sys.stderr.isatty() else _PROGRESS_IN_A_LOG),
    )
    with (folder / RESULTS).open("ab") as file, progress:
        for chunk in _chunks(clips, options.chunk_size):
            write_json(folder / SUMMARY, summarise(record, tally))
            if options.stop_file is not None and options.stop_file.exists():
                return STOP_FILE
            rows = _in_turn(examiner, clips, chunk) if threads == 1 else _at_once(examiner, clips, chunk, threads)
            for row in rows:
                file.write(encode_row(row))
                file.flush()
                tally.add(row)
                progress.update()
                if streak.after(row) >= options.max_error_streak:
                    logger.error("Stopping after %d failures in a row. The last: %s", streak.length, row["error"])
                    return ERROR_STREAK
            os.fsync(file.fileno())
    return None


class _Streak:
    """Counts failures in a row, leaving out those that were to be expected, or no resume could get past them."""

    def __init__(self, failed_before: set[str]) -> None:
        self._failed_before, self._last_bad_video, self.length = failed_before, "", 0

    def after(self, row: Row) -> int:
        if row["status"] == "ok":
            self.length = 0
        elif row["item_id"] not in self._failed_before and row["video"] != self._last_bad_video:
            self.length += 1
            self._last_bad_video = row["video"] if row["details"].get("failed") == "video" else ""
        return self.length


def _chunks(clips: Sequence[ClipItems], size: int) -> Iterator[range]:
    """Whole clips, until they hold `size` items."""
    start, held = 0, 0
    for end, (_, items) in enumerate(clips, start=1):
        held += len(items)
        if held >= size or end == len(clips):
            yield range(start, end)
            start, held = end, 0


def _in_turn(examiner: Examiner, clips: Sequence[ClipItems], chunk: range) -> Iterator[Row]:
    for number in chunk:
        for clip, _ in clips[number : number + 2]:
            examiner.backend.prefetch(clip)
        yield from examiner.rows(*clips[number])


def _at_once(examiner: Examiner, clips: Sequence[ClipItems], chunk: range, threads: int) -> Iterator[Row]:
    """Daemon threads, not a pool, so that Ctrl-C need not wait for a slow server."""
    numbers, is_abandoned = iter(chunk), threading.Event()
    finished: queue.SimpleQueue[Row | BaseException] = queue.SimpleQueue()

    def work() -> None:
        try:
            while not is_abandoned.is_set() and (number := next(numbers, None)) is not None:
                for row in examiner.rows(*clips[number]):
                    finished.put(row)
        except BaseException as error:
            finished.put(error)

    for _ in range(min(threads, len(chunk))):
        threading.Thread(target=work, daemon=True).start()
    try:
        for _ in range(sum(len(clips[number][1]) for number in chunk)):
            result = finished.get()
            if isinstance(result, BaseException):
                raise result
            yield result
    finally:
        is_abandoned.set()
