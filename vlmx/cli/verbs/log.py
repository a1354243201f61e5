"""`log`: send run folders to MLflow."""

from pathlib import Path

from vlmx.cli.terminal import plain
from vlmx.runs.folder.finding import find_runs
from vlmx.tracking.mlflow_logger import MlflowLogger
from vlmx.tracking.mlflow_store import without_secrets


def main(*, runs: tuple[Path, ...], logger: MlflowLogger) -> None:
    for run in find_runs(runs):
        logger.log_run(run)
        print(f"Sent {plain(run.path)} to {without_secrets(logger.tracking_uri)}")
