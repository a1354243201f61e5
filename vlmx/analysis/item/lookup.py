"""Finding an item's row in each of some runs."""

from collections.abc import Sequence

from vlmx.core.checks import nearest_ids
from vlmx.core.errors import UsageError
from vlmx.core.records import Row
from vlmx.runs.folder.files import Run


def rows_of_item(runs: Sequence[Run], item_id: str) -> list[tuple[Run, Row]]:
    """Of the runs that have one. A shard, a subset or an unfinished run may not."""
    found, other_ids = [], dict[str, None]()
    for run in runs:
        for row in run.rows():
            if str(row["item_id"]) == item_id:
                found.append((run, row))
                break
            other_ids[str(row["item_id"])] = None
    if found:
        return found
    holder = f"{runs[0].path} has no" if len(runs) == 1 else f"None of the {len(runs)} runs has an"
    is_unfinished = any(run.summary["n_items"] < run.summary["n_planned"] for run in runs)
    unreached = " An unfinished run may not have reached it yet." * is_unfinished
    raise UsageError(f"{holder} item {item_id!r}.{nearest_ids(item_id, other_ids)}{unreached}")
