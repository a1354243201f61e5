"""MLflow's pages on a store, served to this machine alone."""

import logging
import os
import socket
import sys
from typing import NoReturn

from vlmx.core.errors import UsageError
from vlmx.core.secrets import without_secrets
from vlmx.tracking.mlflow_logger import MlflowLogger, TrackingError
from vlmx.tracking.mlflow_store import QUIET_ENVIRONMENT, database_file

logger = logging.getLogger(__name__)

_HOST = "127.0.0.1"


def serve(tracker: MlflowLogger, port: int) -> NoReturn:
    """Become the MLflow server, so that Ctrl-C and signals reach it directly."""
    tracking_uri = tracker.tracking_uri
    if tracking_uri.startswith(("http:", "https:")):
        raise UsageError(f"{without_secrets(tracking_uri)} is a server with pages of its own. Open it in a browser.")
    database = database_file(tracking_uri)
    if database is not None and not database.exists():
        raise UsageError(
            f"There is no MLflow store at {database}. Run something first, go to the folder that you ran it from, "
            "or set logger.tracking_uri."
        )
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((_HOST, port))
        except OSError as error:
            raise UsageError(
                f"Port {port} cannot be used ({error.strerror}). Set another, as in port={port + 1}."
            ) from None
    print(f"Starting MLflow at http://{_HOST}:{port}, which takes a moment. Ctrl-C stops it.", flush=True)
    try:
        tracker.close_abandoned()
    except TrackingError as error:
        logger.warning("%s", error)
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", tracking_uri]
    command += ["--host", _HOST, "--port", str(port), "--workers", "1"]
    os.execve(
        sys.executable, command, {**os.environ, **QUIET_ENVIRONMENT, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    )
