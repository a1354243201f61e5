"""A ledger of the runs made on each holdout, since every look at one weakens it."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmx.core.selection import Manifest
from vlmx.runs.folder.describe import digest
from vlmx.runs.folder.record import RunRecord

logger = logging.getLogger(__name__)

LEDGER = Path("outputs/holdout_uses.jsonl")


def describe_manifest(manifest: Manifest) -> dict[str, Any]:
    # The digest is of the ids, so a renamed copy is the same holdout.
    described = {"name": manifest.name, "role": manifest.role, "digest": digest(sorted(manifest.item_ids))}
    return described | ({"ledger": str(LEDGER.absolute())} if manifest.role == "holdout" else {})


def record_use(record: RunRecord) -> None:
    if record.manifest is None or record.manifest["role"] != "holdout":
        return
    ledger = Path(record.manifest["ledger"])
    use = {"format_version": 1, "holdout": record.manifest["digest"], "use": use_key(record), "at": record.started_at}
    try:
        ledger.parent.mkdir(parents=True, exist_ok=True)
        with ledger.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(use)}")  # the line break comes first, to end a line that a crash tore
    except OSError as error:
        logger.warning("This use of the holdout could not be noted in %s (%s).", ledger, error.strerror)


def use_key(record: RunRecord) -> str:
    """One for each set of settings tried. Shards, resumes and exact repeats are the same look."""
    return digest(sorted((key, value) for key, value in record.settings.items() if not key.startswith("shard.")))


def recorded_uses(manifest: Mapping[str, Any]) -> set[str]:
    """The `use_key`s that the ledger holds for this holdout. Empty where the ledger is out of reach."""
    try:
        lines = Path(manifest["ledger"]).read_text(encoding="utf-8").splitlines()
    except OSError:
        return set()
    uses = [json.loads(line) for line in lines if line.endswith("}")]
    return {use["use"] for use in uses if use["holdout"] == manifest["digest"]}
