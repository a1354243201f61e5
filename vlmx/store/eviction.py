"""Measuring the store, and trimming it by least recent use."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vlmx.core.files import PARTIAL_SUFFIX

LAYOUT = "v1"
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
_ABANDONED_AFTER_S = 3600


class StoredFile(NamedTuple):
    last_used: float
    size_bytes: int
    kind: str
    path: Path


def entries(root: Path) -> Iterator[StoredFile]:
    """The store's own files and no others, so that trimming a mistyped folder deletes nothing."""
    for path in (root / LAYOUT).glob("*/??/*"):
        with suppress(FileNotFoundError):  # another process may be trimming
            status = path.stat()
            abandoned = path.suffix == PARTIAL_SUFFIX and time.time() - status.st_mtime > _ABANDONED_AFTER_S
            if abandoned or _ENTRY_NAME.fullmatch(path.name):
                yield StoredFile(status.st_mtime, status.st_size, path.parent.parent.name, path)


def trim(root: Path, max_bytes: float, target_bytes: float) -> int:
    """If the store holds more than `max_bytes`, shrink it to `target_bytes`. Returns the bytes left."""
    held = sum(entry.size_bytes for entry in entries(root))
    if held > max_bytes:
        for entry in sorted(entries(root)):
            if held <= target_bytes:
                break
            entry.path.unlink(missing_ok=True)
            held -= entry.size_bytes
    return held
