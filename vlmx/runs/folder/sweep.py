"""The folder of a sweep: `sweep.json`, and one run folder a cell."""

import hashlib
import json
import re
import uuid
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from natsort import natsorted

from vlmx.core.errors import UsageError
from vlmx.runs.folder.files import RECORD, Run, load_run, write_json, write_results, writing
from vlmx.runs.loop import INTERRUPTED

SWEEP = "sweep.json"
_MAX_NAME_BYTES = 120


def begin_sweep(folder: Path, name: str, swept_keys: list[str]) -> dict[str, Any]:
    """Write the sweep's record, while holding the folder. Naming the folder again continues the same sweep."""
    if (folder / RECORD).exists():
        raise UsageError(f"{folder} holds a single run, not a sweep. Choose another output_dir.")
    earlier = read_sweep(folder)
    sweep_id = earlier["sweep_id"] if earlier else uuid.uuid4().hex
    sweep = {"format_version": 1, "sweep_id": sweep_id, "name": name, "swept_keys": swept_keys}
    write_json(folder / SWEEP, sweep)
    return sweep


def note_cells(folder: Path, sweep: Mapping[str, Any], cells: Iterable[Path]) -> None:
    """So that a sweep which was cut short between two cells is not taken for a whole one."""
    write_json(folder / SWEEP, {**sweep, "cells": list(dict.fromkeys(cell.name for cell in cells))})


def read_sweep(folder: Path) -> dict[str, Any] | None:
    path = folder / SWEEP
    try:
        return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else None
    except ValueError:
        raise UsageError(f"{path} is damaged. Delete it: the sweep's runs do not depend on it.") from None


def cell_folder_name(overrides: Mapping[str, str]) -> str:
    """The same for the same cell, so that it resumes, and free of what Hydra or a shell would need quoted."""
    exact = "__".join(f"{key}-{value}" for key, value in overrides.items()) or "run"
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", exact)[:_MAX_NAME_BYTES]
    return name if name == exact else f"{name}-{hashlib.sha256(exact.encode()).hexdigest()[:6]}"


def cell_folders(folder: Path) -> list[Path]:
    """The runs directly below a folder, with numbers in their names in numeric order."""
    return natsorted((record.parent for record in folder.glob(f"*/{RECORD}")), key=lambda path: path.name)


def close_abandoned(folder: Path, ended: Collection[Path]) -> list[Run]:
    """Bring up to date the summaries of the unfinished cells that have no writer, other than those that `ended`."""
    closed = []
    for cell in cell_folders(folder):
        if cell in ended:
            continue
        # One that is locked or unreadable is left for the resume to explain.
        with suppress(UsageError, OSError), writing(cell):
            if (run := load_run(cell)).summary["stopped_early"]:
                write_results(cell, run.record, run.rows(), run.summary["stop_reason"] or INTERRUPTED)
                closed.append(load_run(cell))
    return closed
