"""Reaching an MLflow store: quietly, and without two processes creating it at once."""

import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock

from vlmx.core.errors import UsageError

logger = logging.getLogger(__name__)

_SQLITE = "sqlite:///"
_WAIT_OUT_A_LOCK_S = 60
_ONE_THREAD = threading.Lock()
QUIET_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# A dead server should cost seconds, not the client's minutes of retries: `log` can send the run later.
_DEFAULT_ENVIRONMENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}


def resolve_uri(typed: str) -> str:
    """A plain path is an SQLite file. Paths are made absolute, so that every job means the same store."""
    if typed.lower().startswith("file:") and os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
        raise UsageError(
            f"logger.tracking_uri={typed} names a file store, which MLflow has retired. Name a database file, as in "
            "logger.tracking_uri=outputs/mlflow.db, or set MLFLOW_ALLOW_FILE_STORE=true to go on using it."
        )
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


def with_client(uri: str, work: Callable[[Any], None]) -> None:
    """Call `work` with an `MlflowClient`, and again from its start while another program has the database locked."""
    with _ONE_THREAD:
        _import_quietly()
        deadline_s, has_said = time.monotonic() + _WAIT_OUT_A_LOCK_S, False
        while True:
            try:
                with _connected(uri) as client:
                    return work(client)
            except Exception as error:
                if "database is locked" not in str(error) or time.monotonic() > deadline_s:
                    raise
            if not has_said:
                logger.info("Another program has locked the MLflow database. Waiting for up to a minute.")
            has_said = True
            time.sleep(1)


def _import_quietly() -> None:
    os.environ.update(QUIET_ENVIRONMENT)  # read when MLflow is imported
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import_module("mlflow")
    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def _connected(uri: str) -> Iterator[Any]:
    """On SQLite, vlmx's own processes take turns."""
    from mlflow import MlflowClient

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
