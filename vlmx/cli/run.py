"""One job of `run`, alone or as a cell of a sweep, in whichever process the launcher chose."""

import logging
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from vlmx.cli.config import build_job, build_logger, resolved
from vlmx.cli.terminal import command
from vlmx.core.errors import UsageError, VlmxError
from vlmx.core.secrets import for_the_record
from vlmx.runs.evaluate import Job
from vlmx.runs.folder.files import RECORD, load_run, read_record
from vlmx.runs.loop import ERROR_STREAK
from vlmx.tracking.mlflow_logger import TrackingError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobResult:
    name: str
    folder: str
    status: int
    error: str | None = None
    tracking_uri: str | None = None
    """Set if the run reached MLflow."""


def execute(config: DictConfig, folder: Path, name: str | None, sweep: Mapping[str, Any] | None) -> JobResult:
    """Raises only on an interruption, so that one job's failure never ends the others."""
    status, error, has_begun = 0, None, False
    try:
        job = _job(config, name, sweep)
        has_begun = True
        summary = job.run(folder).summary
        status = int(summary["n_errors"] > 0 or summary["stop_reason"] == ERROR_STREAK)
    except VlmxError as failure:
        status, error = 2 if isinstance(failure, UsageError) else 1, str(failure)
    except Exception:
        status, error = 1, f"Unexpected failure:\n{traceback.format_exc()}"
    except KeyboardInterrupt:
        if has_begun and (folder / RECORD).exists():
            _track(config, JobResult(name or "", str(folder), 0), None)
        raise
    result = JobResult(name or "run", str(folder), status, error)
    return replace(result, tracking_uri=_track(config, result, sweep))


def _job(config: DictConfig, name: str | None, sweep: Mapping[str, Any] | None) -> Job:
    job, run = build_job(resolved(config))
    manifest = job.selection.manifest
    swept = [key for key in (sweep or {}).get("swept_keys", []) if key.partition(".")[0] == "planner"]
    if swept and manifest is not None and manifest.role == "holdout" and not run.allow_holdout_sweep:
        raise UsageError(
            f"{manifest.name} is a holdout, and sweeping {', '.join(swept)} on it would tune on the test. "
            "Sweep the dev manifest and use `select`, or set allow_holdout_sweep=true."
        )
    return replace(job, name=name, sweep=sweep and {key: sweep[key] for key in ("sweep_id", "name")})


def _track(config: DictConfig, result: JobResult, sweep: Mapping[str, Any] | None) -> str | None:
    folder = Path(result.folder)
    try:
        tracker = build_logger(config)
        if tracker is None:
            return None
        if result.error is None and read_record(folder) is not None:
            tracker.log_run(load_run(folder))
        elif sweep is not None:
            tracker.log_failure(result.name, _as_far_as_resolved(config), result.error or "", sweep, folder)
        else:
            return None
    except TrackingError as error:
        later = f" The run is safe. Send it later with: {command('log', f'runs={folder}')}"
        logger.warning("%s%s", error, later if result.error is None else "")
        return None
    except UsageError:
        return None  # the job has failed for the same cause, and says so
    return tracker.tracking_uri


def _as_far_as_resolved(config: DictConfig) -> dict[str, Any]:
    try:
        return for_the_record(resolved(config))
    except UsageError:
        return {}
