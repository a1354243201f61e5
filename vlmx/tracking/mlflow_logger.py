"""Sending run folders to MLflow. Sending one again updates its MLflow run rather than adding another."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from vlmx.core.errors import UsageError, VlmxError
from vlmx.core.secrets import without_secrets
from vlmx.runs.folder.files import CONFIG, RECORD, RESULTS, SUMMARY, Run
from vlmx.runs.folder.identity import flatten
from vlmx.runs.folder.record import FORMAT_VERSION
from vlmx.runs.loop import ERROR_STREAK
from vlmx.tracking.mlflow_store import connected, database_file, resolve_uri

_RUN_TAG, _SWEEP_TAG = "vlmx.run_id", "vlmx.sweep_id"
_OPEN_ON_RUNS = {"mlflow.experimentKind": "custom_model_development"}  # and not on the pages for traces


class TrackingError(VlmxError):
    """MLflow could not be reached or written. The run folders are unharmed."""


class MlflowLogger:
    """Runs are sent when they end, and are closed as they are created, so a kill leaves none marked as running."""

    def __init__(self, tracking_uri: str = "outputs/mlflow.db", experiment: str = "vlmx") -> None:
        if not experiment.strip():
            raise UsageError("logger.experiment is empty. Give the experiment a name.")
        self.tracking_uri, self.experiment = resolve_uri(tracking_uri), experiment

    def log_run(self, run: Run) -> None:
        record, summary = run.record, run.summary
        environment = {f"env.{key}": value for key, value in flatten(record.environment).items()}
        tags = environment | {
            "vlmx.output_dir": run.path.absolute(),
            "vlmx.coverage": summary["coverage"]["label"],
            "vlmx.format_version": FORMAT_VERSION,
            "mlflow.note.content": "\n\n".join(record.notes) or None,
            "mlflow.source.git.commit": record.environment.get("git_commit"),
        }
        params = {"benchmark": record.benchmark.name, **flatten(run.config)}
        started_ms = int(datetime.fromisoformat(record.started_at).timestamp() * 1000)
        with self._session() as session:
            parent = session.sweep_parent(record.sweep, run.path.parent) if record.sweep else None
            run_id = session.find_or_create(_RUN_TAG, record.run_id, record.name, parent, started_ms)
            session.write(run_id, params, run.metrics, tags)
            for name in (CONFIG, RECORD, RESULTS, SUMMARY):
                if (run.path / name).is_file():
                    session.client.log_artifact(run_id, str(run.path / name))
            session.client.set_terminated(run_id, _status(summary))
            if record.sweep:  # this run supersedes the record of the cell's earlier failure
                for failure in session.search(f"tags.`{_RUN_TAG}` = '{_failure_key(record.sweep, run.path)}'"):
                    session.client.delete_run(failure)

    def log_failure(
        self, name: str, config: Mapping[str, Any], error: str, sweep: Mapping[str, Any], folder: Path
    ) -> None:
        """A cell of a sweep that failed before it had a run to send."""
        with self._session() as session:
            parent = session.sweep_parent(sweep, folder.parent)
            run_id = session.find_or_create(_RUN_TAG, _failure_key(sweep, folder), name, parent)
            session.write(run_id, flatten(config), {}, {"vlmx.error": error, "mlflow.note.content": error})
            session.client.set_terminated(run_id, "FAILED")

    def update_sweep(
        self, sweep: Mapping[str, Any], folder: Path, *, status: str | None = None, files: Sequence[Path] = ()
    ) -> None:
        """Set the parent's status, or attach files to it."""
        with self._session() as session:
            parent = session.sweep_parent(sweep, folder)
            for path in files:
                session.client.log_artifact(parent, str(path))
            if status is not None:
                # A worker may have been killed between creating its run and closing it.
                for child in session.search(f"tags.`mlflow.parentRunId` = '{parent}' and status = 'RUNNING'"):
                    session.client.set_terminated(child, "KILLED")
                session.client.set_terminated(parent, status)

    @contextmanager
    def _session(self) -> Iterator["_Session"]:
        try:
            with connected(self.tracking_uri) as client:
                yield _Session(client, self._experiment_id(client))
        except Exception as error:  # the client passes on whatever its database or HTTP layer raises
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
            raise TrackingError(without_secrets(f"MLflow at {self.tracking_uri} failed: {cause}")) from error

    def _experiment_id(self, client: Any) -> str:
        experiment = client.get_experiment_by_name(self.experiment)
        if experiment is None:
            database = database_file(self.tracking_uri)
            # MLflow's own default lies under whichever folder the command ran in.
            location = database and (database.parent / "mlartifacts").as_uri()
            try:
                return str(client.create_experiment(self.experiment, artifact_location=location, tags=_OPEN_ON_RUNS))
            except Exception:
                if (experiment := client.get_experiment_by_name(self.experiment)) is None:  # or another job just did
                    raise
        if experiment.lifecycle_stage == "deleted":
            raise VlmxError(f"the experiment {self.experiment} was deleted. Restore it, or set logger.experiment.")
        return str(experiment.experiment_id)


class _Session:
    def __init__(self, client: Any, experiment_id: str) -> None:
        self.client, self._experiment_id = client, experiment_id

    def search(self, condition: str) -> list[str]:
        return [run.info.run_id for run in self.client.search_runs([self._experiment_id], condition)]

    def sweep_parent(self, sweep: Mapping[str, Any], folder: Path) -> str:
        if found := self.search(f"tags.`{_SWEEP_TAG}` = '{sweep['sweep_id']}'"):
            return found[0]
        with FileLock(folder / ".mlflow.lock"):  # parallel jobs must agree on one
            return self.find_or_create(_SWEEP_TAG, sweep["sweep_id"], sweep["name"], None)

    def find_or_create(self, tag: str, value: str, name: str, parent: str | None, started_ms: int | None = None) -> str:
        if found := self.search(f"tags.`{tag}` = '{value}'"):
            return found[0]
        tags = {tag: value, "mlflow.source.name": "vlmx"} | ({"mlflow.parentRunId": parent} if parent else {})
        run = self.client.create_run(self._experiment_id, start_time=started_ms, tags=tags, run_name=name[:250])
        self.client.set_terminated(run.info.run_id, "FINISHED" if tag == _SWEEP_TAG else "KILLED")
        return str(run.info.run_id)

    def write(
        self, run_id: str, params: Mapping[str, Any], metrics: Mapping[str, Any], tags: Mapping[str, Any]
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        held, now_ms = self.client.get_run(run_id).data, int(time.time() * 1000)
        self.client.log_batch(
            run_id,
            metrics=[
                Metric(_key(name), float(value), now_ms, 0)
                for name, value in metrics.items()
                if value is not None and held.metrics.get(_key(name)) != value
            ],
            # A param can never be changed. Those that a resume may change say where or how fast, not what.
            params=[Param(_key(name), _text(value)) for name, value in params.items() if _key(name) not in held.params],
            tags=[RunTag(_key(name), _text(value)) for name, value in tags.items() if value is not None],
        )


def _status(summary: Mapping[str, Any]) -> str:
    if summary["stop_reason"] == ERROR_STREAK or 0 < summary["n_items"] == summary["n_errors"]:
        return "FAILED"
    return "KILLED" if summary["stopped_early"] else "FINISHED"


def _failure_key(sweep: Mapping[str, Any], folder: Path) -> str:
    return f"{sweep['sweep_id']}-{_key(folder.name)}"


def _key(name: str) -> str:
    """One refused name would drop a whole batch, and a user's own backend may use any."""
    return re.sub(r"[^\w ./-]", "_", name)[:250]


def _text(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value)
