"""One pass of `run`, over a single run or a sweep's cells, in whichever process the launcher chose."""

import logging
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlmx.cli.cells import ComposedCell
from vlmx.cli.config import build_job, build_logger
from vlmx.cli.terminal import command
from vlmx.core.errors import UsageError, VlmxError
from vlmx.core.secrets import for_the_record
from vlmx.runs.evaluate import Job
from vlmx.runs.folder.files import RECORD, Run, load_run, read_record
from vlmx.runs.loop import ERROR_STREAK
from vlmx.runs.progress import Progress
from vlmx.runs.together import run_together
from vlmx.tracking.mlflow_logger import TrackingError

logger = logging.getLogger(__name__)

_POLICIES = ("planner", "reducer", "method", "budget")


@dataclass(frozen=True)
class JobResult:
    name: str
    folder: str
    status: int
    error: str | None = None
    tracking_uri: str | None = None
    """Set if the run reached MLflow."""


def execute(cells: Sequence[ComposedCell], sweep: Mapping[str, Any] | None, progress: Progress) -> Iterator[JobResult]:
    """Cells that share a pass. Raises only on an interruption, so that one cell's failure never ends the others."""
    jobs: list[tuple[Job, Path]] = []
    ends: dict[Path, Run | Exception] = {}
    for cell in cells:
        try:
            jobs.append((_job(cell, sweep), cell.folder))
        except Exception as error:
            ends[cell.folder] = error
            progress.expect(None)
    try:
        ends |= zip((folder for _, folder in jobs), run_together(jobs, progress), strict=True)
    except KeyboardInterrupt:
        for cell in (cell for cell in cells if cell.folder not in ends and (cell.folder / RECORD).exists()):
            _track(cell, JobResult(cell.name or "", str(cell.folder), 0), None)
        raise
    for cell in cells:
        result = JobResult(cell.name or "run", str(cell.folder), *_status(ends[cell.folder]))
        yield replace(result, tracking_uri=_track(cell, result, sweep))


def _job(cell: ComposedCell, sweep: Mapping[str, Any] | None) -> Job:
    if cell.refusal is not None:
        raise UsageError(cell.refusal)
    job, run = build_job(cell.values)
    manifest = job.selection.manifest
    swept = [key for key in (sweep or {}).get("swept_keys", []) if key.partition(".")[0] in _POLICIES]
    if swept and manifest is not None and manifest.role == "holdout" and not run.allow_holdout_sweep:
        raise UsageError(
            f"{manifest.name} is a holdout, and sweeping {', '.join(swept)} on it would tune on the test. "
            "Sweep the dev manifest and use `select`, or set allow_holdout_sweep=true."
        )
    return replace(job, name=cell.name, sweep=sweep and {key: sweep[key] for key in ("sweep_id", "name")})


def _status(end: Run | Exception) -> tuple[int, str | None]:
    if isinstance(end, Run):
        return int(end.summary["n_errors"] > 0 or end.summary["stop_reason"] == ERROR_STREAK), None
    if isinstance(end, VlmxError):
        return 2 if isinstance(end, UsageError) else 1, str(end)
    return 1, f"Unexpected failure:\n{''.join(traceback.format_exception(end))}"


def _track(cell: ComposedCell, result: JobResult, sweep: Mapping[str, Any] | None) -> str | None:
    folder = cell.folder
    try:
        tracker = build_logger(cell.values.get("logger"))
        if tracker is None:
            return None
        if result.error is None and read_record(folder) is not None:
            tracker.log_run(load_run(folder))
        elif sweep is not None:
            config = {} if cell.refusal else for_the_record(cell.values)
            tracker.log_failure(result.name, config, result.error or "", sweep, folder)
        else:
            return None
    except TrackingError as error:
        later = f" The run is safe. Send it later with: {command('log', f'runs={folder}')}"
        logger.warning("%s%s", error, later if result.error is None else "")
        return None
    except UsageError:
        return None  # the job has failed for the same cause, and says so
    return tracker.tracking_uri
