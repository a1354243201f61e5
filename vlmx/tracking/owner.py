"""Which process marked an MLflow run as running, and whether it is still there."""

import os
import socket
import time
from collections.abc import Mapping

import psutil

OWNER_TAG, SEEN_TAG = "vlmx.process", "vlmx.seen_at_ms"
SILENCE_S = 3600
"""After so long with no word, a process is taken for dead, wherever it ran."""


def now_ms() -> int:
    return int(time.time() * 1000)


def this_process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def claim() -> dict[str, str]:
    return {OWNER_TAG: this_process(), SEEN_TAG: str(now_ms())}


def is_abandoned(tags: Mapping[str, str]) -> bool:
    if now_ms() - int(tags.get(SEEN_TAG, 0)) > SILENCE_S * 1000:
        return True
    host, _, process_id = tags.get(OWNER_TAG, "").rpartition(":")
    try:
        return host == socket.gethostname() and psutil.Process(int(process_id)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
