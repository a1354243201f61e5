"""`report`: write the HTML report, and attach it to the sweep's MLflow parent."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from vlmx.cli.terminal import plain
from vlmx.core.errors import UsageError, VlmxError
from vlmx.core.secrets import without_secrets
from vlmx.runs.folder.files import RECORD, Run
from vlmx.runs.folder.finding import find_runs
from vlmx.runs.folder.sweep import read_sweep
from vlmx.tracking.mlflow_logger import MlflowLogger
from vlmx.tracking.mlflow_store import database_file, resolve_uri

_log = logging.getLogger(__name__)

_Tracking = MlflowLogger | dict[str, str | None]


def main(
    *,
    runs: tuple[Path, ...],
    output_dir: Path | None,
    max_examples: int,
    thumbnail_budget_s: float,
    logger: _Tracking | None,
) -> None:
    from vlmx.analysis.report.page import write_report

    if isinstance(logger, dict) and (unknown := logger.keys() - {"tracking_uri", "experiment"}):
        raise UsageError(f"logger.{min(unknown)} is not a setting. Leave it out.")
    found = find_runs(runs)
    sweeps = [path for path in dict.fromkeys(runs) if path.is_dir() and read_sweep(path)]
    folder = output_dir or _default_folder([*sweeps, *runs][0])
    report = write_report(found, folder, max_examples=max_examples, thumbnail_budget_s=thumbnail_budget_s)
    for note in report.notes:
        print(f"Note: {plain(note)}")
    print(f"Report: {plain(report.files[0])}\nBeside it: {', '.join(path.name for path in report.files[1:])}")
    if logger is not None:
        for sweep in sweeps:
            _attach(sweep, [run for run in found if run.path.parent == sweep], logger, report.files)


def _default_folder(path: Path) -> Path:
    if path.is_dir():
        return path / "report"
    return path.parent / "report" if (path.parent / RECORD).is_file() else Path("outputs/reports") / path.stem


def _attach(folder: Path, cells: Sequence[Run], told: _Tracking, files: Sequence[Path]) -> None:
    try:
        tracker = told if isinstance(told, MlflowLogger) else _tracker_of(folder, cells, told)
        if tracker is not None and (sweep := read_sweep(folder)):
            tracker.update_sweep(sweep, folder, files=files)
            print(plain(f"Attached to the sweep {sweep['name']} in {without_secrets(tracker.tracking_uri)}"))
    except VlmxError as error:
        _log.warning("The report is written, but not attached to the sweep in %s. %s", folder, error)


def _tracker_of(folder: Path, cells: Sequence[Run], told: dict[str, str | None]) -> MlflowLogger | None:
    """The store that the cells were logged to, but for what the user overrides."""
    logged: dict[str, str] = next(filter(None, (cell.config.get("logger") for cell in cells)), {})
    uri = told.get("tracking_uri") or (logged.get("tracking_uri") and _reachable(logged["tracking_uri"], folder))
    return MlflowLogger(uri, told.get("experiment") or logged.get("experiment", "vlmx")) if uri else None


def _reachable(recorded: str, folder: Path) -> str:
    """A config holds no password, and its relative path starts from wherever the sweep was launched."""
    remedy = "Name the store with logger.tracking_uri=URI, or set logger=none."
    if ":***@" in recorded:
        if without_secrets(current := os.environ.get("MLFLOW_TRACKING_URI", "")) != recorded:
            raise UsageError(f"The runs do not record the password of {recorded}. {remedy}")
        return current
    if database_file(resolve_uri(recorded)) is None:
        return recorded
    path = Path(recorded.removeprefix("sqlite:///")).expanduser()
    for start in (*folder.absolute().parents, Path.cwd()):
        if (start / path).is_file():
            return str(start / path)
    raise UsageError(f"Its store, {recorded}, is not here. {remedy}")
