"""A small process that sleeps until its parent dies, however it dies, and then closes the parent's MLflow runs."""

import json
import subprocess
import sys

from vlmx.tracking.owner import this_process


class Watchdog:
    def __init__(self, tracking_uri: str, experiment: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # or a signal to the whole group would end it too
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        # The URI may hold a password, which a command line would show to everyone.
        self._pipe.write(json.dumps([tracking_uri, experiment, this_process()]).encode())

    def call_off(self) -> None:
        self._process.kill()
        self._process.wait()

    def wake(self) -> None:
        self._pipe.close()


def _close_runs_when_woken() -> None:
    tracking_uri, experiment, process = json.load(sys.stdin)  # reads until the parent's end of the pipe closes
    from vlmx.tracking.mlflow_logger import MlflowLogger
    from vlmx.tracking.mlflow_store import database_file

    if (database := database_file(tracking_uri)) is None or database.exists():
        MlflowLogger(tracking_uri, experiment).close_runs_of(process)


if __name__ == "__main__":
    _close_runs_when_woken()
