"""Finding a few of a run's rows by their ids, without parsing the rest."""

import json
from collections.abc import Collection, Sequence
from itertools import islice

from vlmx.core.checks import nearest_ids
from vlmx.core.errors import UsageError
from vlmx.core.records import Row
from vlmx.runs.folder.files import RESULTS, Run
from vlmx.runs.folder.results_file import encode_row


def rows_of(run: Run, item_ids: Collection[str]) -> dict[str, Row]:
    """A line starts with its id, and an item's last whole line stands."""
    starts = tuple(encode_row({"item_id": item_id}).removesuffix(b"}\n") for item_id in item_ids)
    rows = []
    if (run.path / RESULTS).is_file():
        with (run.path / RESULTS).open("rb", buffering=2**20) as file:
            rows = [json.loads(line) for line in file if line.startswith(starts) and line.endswith(b"\n")]
    found = {row["item_id"]: row for row in rows}
    if missing := set(item_ids) - found.keys():  # an imported file, or one that another tool has rewritten
        wanted = (row for row in run.rows() if row["item_id"] in missing)
        found |= {row["item_id"]: row for row in islice(wanted, len(missing))}
    return found


def rows_of_item(runs: Sequence[Run], item_id: str) -> list[tuple[Run, Row]]:
    """Of the runs that have one. A shard, a subset or an unfinished run may not."""
    if found := [(run, row) for run in runs for row in rows_of(run, [item_id]).values()]:
        return found
    other_ids = dict.fromkeys(str(row["item_id"]) for run in runs for row in run.rows())
    holder = f"{runs[0].path} has no" if len(runs) == 1 else f"None of the {len(runs)} runs has an"
    is_unfinished = any(run.summary["n_items"] < run.summary["n_planned"] for run in runs)
    unreached = " An unfinished run may not have reached it yet." * is_unfinished
    raise UsageError(f"{holder} item {item_id!r}.{nearest_ids(item_id, other_ids)}{unreached}")
