"""The runs of one MLflow experiment: finding, creating and writing them, in few calls."""

from collections.abc import Mapping
from typing import Any

from vlmx.core.errors import VlmxError
from vlmx.tracking.mlflow_store import database_file
from vlmx.tracking.naming import MAX_LENGTH, as_key, as_text
from vlmx.tracking.owner import claim, now_ms

RUNNING, FAILED, KILLED, FINISHED = "RUNNING", "FAILED", "KILLED", "FINISHED"
PARENT_TAG, NOTE_TAG, FOLDER_TAG = "mlflow.parentRunId", "mlflow.note.content", "vlmx.output_dir"
_STEP_TAG = "vlmx.step"
_OPEN_ON_RUNS = {"mlflow.experimentKind": "custom_model_development"}  # and not on the pages for traces


class Experiment:
    """A `held` is an MLflow run as it was read from the store."""

    def __init__(self, client: Any, experiment_id: str) -> None:
        self.client, self._id = client, experiment_id

    @classmethod
    def named(cls, client: Any, name: str, uri: str) -> "Experiment":
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            database = database_file(uri)
            # MLflow's own default lies under whichever folder the command ran in.
            location = database and (database.parent / "mlartifacts").as_uri()
            try:
                return cls(client, client.create_experiment(name, artifact_location=location, tags=_OPEN_ON_RUNS))
            except Exception:
                if (experiment := client.get_experiment_by_name(name)) is None:  # or another job just did
                    raise
        if experiment.lifecycle_stage == "deleted":
            raise VlmxError(f"the experiment {name} was deleted. Restore it, or set logger.experiment.")
        return cls(client, experiment.experiment_id)

    def search(self, condition: str) -> list[Any]:
        found = list(page := self.client.search_runs([self._id], condition))
        while page.token:
            found += (page := self.client.search_runs([self._id], condition, page_token=page.token))
        return found

    def find(self, tag: str, value: str) -> Any:
        return next(iter(self.search(f"tags.`{tag}` = '{value}'")), None)

    def create(self, name: str, tags: Mapping[str, str], started_ms: int) -> Any:
        """It is closed at once, so that a kill while it is being written leaves it marked as killed."""
        tags = {**tags, **claim(), "mlflow.source.name": "vlmx"}
        held = self.client.create_run(self._id, start_time=started_ms, tags=tags, run_name=name[:MAX_LENGTH])
        self.mark(held, KILLED, started_ms)
        return held

    def mark(self, held: Any, status: str, ended_ms: int) -> None:
        self.client.set_terminated(held.info.run_id, status, max(ended_ms, held.info.start_time))

    def write(
        self, held: Any, params: Mapping[str, Any], metrics: Mapping[str, Any], tags: Mapping[str, Any], step: int = 0
    ) -> None:
        """Only what has changed."""
        from mlflow.entities import Metric, Param, RunTag

        data = held.data
        step = max(step, int(data.tags.get(_STEP_TAG, 0)))  # MLflow shows the value at the highest step
        tags = {as_key(name): as_text(value) for name, value in tags.items() if value is not None}
        tags |= {_STEP_TAG: str(step)} if step else {}
        self.client.log_batch(
            held.info.run_id,
            metrics=[
                Metric(as_key(name), float(value), now_ms(), step)
                for name, value in metrics.items()
                if value is not None and data.metrics.get(as_key(name)) != value
            ],
            # A param can never be changed. Those that a resume may change say where or how fast, not what.
            params=[
                Param(as_key(name), as_text(value)) for name, value in params.items() if as_key(name) not in data.params
            ],
            tags=[RunTag(name, value) for name, value in tags.items() if data.tags.get(name) != value],
        )
