"""A few of a run's rows, without parsing the rest."""

import json
from collections.abc import Collection
from itertools import islice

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
