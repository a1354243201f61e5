"""Reading the hub's tables, and refusing those that are not as the benchmark describes them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlmx.assets.paths import stays_inside
from vlmx.core.errors import UsageError

HubRow = dict[str, Any]
PlacedRow = tuple[str, HubRow]
"""A row after its file and place, for messages."""
REMEDY = "Delete the file and fetch it again; if the hub's copy has changed, set benchmark.revision to an older one."


def table_rows(tables_dir: Path, pattern: str) -> list[PlacedRow]:
    """Of one table, which may lie in several files."""
    placed: list[PlacedRow] = []
    for path in _table_files(tables_dir, pattern):
        rows = _read(path)
        if not rows:
            raise UsageError(f"{path} has no rows. {REMEDY}")
        placed += [(f"{path}, row {index} (from 0)", row) for index, row in enumerate(rows)]
    return placed


def stored_row_count(tables_dir: Path, patterns: Sequence[str]) -> int:
    """Of the Parquet files that are there and readable, without reading their rows."""
    count = 0
    for path in (path for pattern in patterns for path in tables_dir.glob(pattern)):
        import pyarrow.parquet

        with suppress(ValueError, OSError):  # `table_rows` names the damage
            count += pyarrow.parquet.read_metadata(path).num_rows
    return count


def relative_video(path: str) -> str:
    if not stays_inside(path):
        raise ValueError(f"the video {path} lies outside the benchmark's folder")
    return path


def index_of_answer(answer: Any, options: Sequence[str]) -> int:
    """For tables that give the right option's text."""
    if (count := options.count(str(answer))) != 1:
        raise ValueError(f"the answer {answer!r} is among the options {list(options)} {count} times, not once")
    return options.index(str(answer))


def _table_files(tables_dir: Path, pattern: str) -> list[Path]:
    paths = sorted(path for path in tables_dir.glob(pattern) if not path.name.startswith("."))
    if not paths:
        raise FileNotFoundError(f"There is no table {tables_dir / pattern}.")
    shards = [re.search(r"-(\d{5})-of-(\d{5})", path.name) for path in paths]
    numbers = [(int(shard[1]), int(shard[2])) if shard else (0, 1) for shard in shards]
    if numbers != [(index, len(paths)) for index in range(len(paths))]:
        names = ", ".join(path.name for path in paths)
        raise UsageError(f"{names} in {paths[0].parent} are not the parts of one table. Delete and fetch them again.")
    return paths


def _read(path: Path) -> list[HubRow]:
    try:
        if path.suffix == ".json":
            rows = json.loads(path.read_bytes())
        else:
            import pyarrow.parquet

            with pyarrow.parquet.ParquetFile(path) as file:
                rows = file.read().to_pylist()
    except (ValueError, OSError) as error:
        raise UsageError(f"Cannot read {path} ({error}). {REMEDY}") from error
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise UsageError(f"{path} is not a list of rows. {REMEDY}")
    return rows
