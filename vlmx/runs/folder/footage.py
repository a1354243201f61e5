"""Telling one copy of a benchmark's videos from another, such as a blurred one under the same names.

Sizes are compared, not contents: a resume or a merge should not have to read hundreds of gigabytes.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from vlmx.core.errors import UsageError
from vlmx.core.records import Item, Row
from vlmx.runs.folder.describe import digest


def video_bytes(path: Path) -> int | None:
    """Of a file, or of a folder's pictures. None if it cannot be seen."""
    try:
        if path.is_dir():
            return sum(file.stat().st_size for file in path.iterdir() if not file.name.startswith("."))
        return path.stat().st_size
    except OSError:
        return None


def footage_digest(items: Sequence[Item]) -> str | None:
    """None unless every video is here, as on a machine that holds only its own shard's."""
    sizes = [video_bytes(path) for path in dict.fromkeys(item.clip.path for item in items)]
    return None if None in sizes else digest(sizes)


def require_same_videos(rows: Iterable[Row], items: Sequence[Item], folder: Path) -> None:
    paths = {item.item_id: item.clip.path for item in items}
    for row in rows:
        if row["status"] == "ok" and row.get("video_bytes") is not None:
            path = paths[row["item_id"]]
            if video_bytes(path) not in (None, row["video_bytes"]):
                raise UsageError(
                    f"{path} is not the video that the run in {folder} used for item {row['item_id']}: its size "
                    "differs. Resume with the same videos, or choose another output_dir."
                )
