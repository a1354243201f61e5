"""Names and values as MLflow can hold and show them."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

MAX_LENGTH = 250
_SHOWN_IN_THE_RUNS_TABLE = 14


def child_name(name: str) -> str:
    """A cell's name, led by its values if the runs table would cut them off."""
    values = re.split(r"(?:^| )[\w./@-]+=", name)[1:]
    if len(name) <= _SHOWN_IN_THE_RUNS_TABLE or not values:
        return name[:MAX_LENGTH]
    led = f"{', '.join(value.rstrip('/').rpartition('/')[2] for value in values)} ({name})"
    if len(led) <= MAX_LENGTH:
        return led
    return f"{led[: MAX_LENGTH - 9]} {hashlib.sha256(name.encode()).hexdigest()[:8]}"


def as_key(name: str) -> str:
    """One refused name would drop a whole batch, and a user's own backend may use any."""
    return re.sub(r"[^\w ./-]", "_", name)[:MAX_LENGTH]


def as_text(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value)
