"""Joining shards into the run that they would have been together."""

import heapq
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vlmx.core.errors import UsageError
from vlmx.runs.folder.files import Run, load_run, require_unused, write_results, write_start, writing
from vlmx.runs.folder.identity import conflicts, describe_differences
from vlmx.runs.folder.record import with_environment


def merge(shards: Sequence[Run], folder: Path) -> Run:
    _require_complete(shards)
    first = shards[0].record
    record = replace(
        first,
        run_id=uuid.uuid4().hex,
        name=" ".join(word for word in first.name.split() if not word.startswith("shard.")) or first.benchmark.name,
        settings={**first.settings, "shard.index": 0, "shard.count": 1},
        n_planned=first.n_selected,
        notes=tuple(dict.fromkeys(note for shard in shards for note in shard.record.notes)),
        sweep=None,
    )
    for shard in shards:
        for environment in (shard.record.environment, *shard.record.later_environments):
            record = with_environment(record, environment)
    config = {**shards[0].config, "shard": {"index": 0, "count": 1}, "output_dir": str(folder)}
    with writing(folder):
        require_unused(folder)
        write_start(folder, record, config)
        write_results(folder, record, heapq.merge(*(shard.rows() for shard in shards), key=lambda row: row["position"]))
    return load_run(folder)


def _require_complete(shards: Sequence[Run]) -> None:
    # The latest record knows the most, such as the code of a user's class.
    first = max(shards, key=lambda shard: len(shard.record.declared))
    for shard in shards:
        if differences := conflicts(first.record.identity, shard.record.identity, ignoring=["shard.index"]):
            raise UsageError(
                f"{first.path} and {shard.path} are not shards of one run. They differ in "
                f"{describe_differences(differences)}. Give the shards of one run at a time."
            )
        if (rows := sum(1 for _ in shard.rows())) != shard.record.n_planned:
            raise UsageError(f"{shard.path} has {rows} of its {shard.record.n_planned} rows. Resume it, then merge.")
    if len({shard.record.footage_digest for shard in shards} - {None}) > 1:
        raise UsageError("The shards ran on different videos of the same names. Run them all on one copy of the data.")
    count = first.record.settings.get("shard.count", 1)
    given = Counter(shard.record.settings.get("shard.index", 0) for shard in shards)
    if repeated := [index for index, times in given.items() if times > 1]:
        raise UsageError(f"Shard {repeated[0]} was given more than once. Give each shard once.")
    if missing := [str(index) for index in range(count) if index not in given]:
        raise UsageError(f"Of {count} shards, shard.index={','.join(missing)} is missing. Run it, and add its folder.")
