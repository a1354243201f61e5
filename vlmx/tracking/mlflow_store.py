"""Reaching an MLflow store: quietly, and without two processes creating it at once."""

import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from vlmx.core.errors import UsageError

_SQLITE = "sqlite:///"
QUIET_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# A dead server should cost seconds, not the client's minutes of retries: `log` can send the run later.
_DEFAULT_ENVIRONMENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}


def resolve_uri(typed: str) -> str:
    """A plain path is an SQLite file. Paths are made absolute, so that every job means the same store."""
    if typed.startswith(_SQLITE) or not re.match(r"[A-Za-z][\w+.-]+:|databricks$", typed):
        path = Path(typed.removeprefix(_SQLITE)).expanduser().absolute()
        if not typed or path.is_dir():
            raise UsageError(
                f"logger.tracking_uri={typed} is a folder. Name a database file, such as {path}/mlflow.db."
            )
        return f"{_SQLITE}{path}"
    return typed


def database_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)) if uri.startswith(_SQLITE) else None


@contextmanager
def connected(uri: str) -> Iterator[Any]:
    """An `MlflowClient`. On SQLite, writers take turns, so none fails on a locked database."""
    os.environ.update(QUIET_ENVIRONMENT)  # read when MLflow is imported
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)
    database = database_file(uri)
    if database is None:
        yield MlflowClient(uri)
        return
    with FileLock(database.with_name(f".{database.name}.lock")):
        if not database.exists():
            # Built aside and moved into place: a schema that a kill cut short can never be opened again.
            partial = database.with_name(f".{uuid.uuid4().hex}.partial")
            try:
                MlflowClient(f"{_SQLITE}{partial}").search_experiments(max_results=1)
                partial.replace(database)
            finally:
                partial.unlink(missing_ok=True)
        yield MlflowClient(uri)
