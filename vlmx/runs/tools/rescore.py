"""Scoring a run's raw replies again, with no model and no dataset."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vlmx.core.records import Row
from vlmx.runs.folder.files import Run, ended_at, load_run, require_unused, write_results, write_start, writing
from vlmx.scoring.rows import score_row


def rescore(run: Run, folder: Path) -> tuple[Run, int]:
    """Write the run, scored afresh, to `folder`, which may be its own. Also gives how many rows changed."""
    changed, record = 0, run.record

    def rows() -> Iterator[Row]:
        nonlocal changed
        for row in run.rows():
            scored = score_row(row, run.record.benchmark, run.record.cache_mode)
            changed += scored != row
            yield scored

    with writing(folder):
        if folder.resolve() != run.path.resolve():
            require_unused(folder)
            record = replace(record, run_id=uuid.uuid4().hex, sweep=None)  # or logging it would replace the original
            write_start(folder, record, run.config)
        write_results(folder, record, rows(), run.summary["stop_reason"], ended_at(run.path, run.summary))
    return load_run(folder), changed
