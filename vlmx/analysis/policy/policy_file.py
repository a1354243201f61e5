"""The winner as a planner config that Hydra loads, with its provenance in the opening comments."""

import json
from pathlib import Path

import yaml

from vlmx.analysis.policy.choosing import Choice
from vlmx.core.errors import UsageError
from vlmx.core.files import write_text
from vlmx.runs.folder.identity import default_planner


def write_policy(choice: Choice, path: Path, *, overwrite: bool = False) -> None:
    text = _text(choice)
    if path.exists() and not overwrite and path.read_bytes() != text.encode():
        raise UsageError(f"{path} holds another selection. Give another name=, or set overwrite=true.")
    write_text(path, text)


def _text(choice: Choice) -> str:
    point = choice.winner.point
    run, record = point.entry.run, point.entry.run.record
    provenance = {
        "rule": str(choice.rule),
        "run": str(run.path.resolve()),
        "run_id": record.run_id,
        "started_at": record.started_at,
        "git_commit": record.environment.get("git_commit"),
        "benchmark": record.benchmark.name,
        "manifest": record.manifest,
        "coverage": point.entry.coverage,
        "model": record.settings.get("model.name") or record.settings.get("model._target_"),
        "model_revision": record.settings.get("backend.model_revision"),
        "cache_mode": record.cache_mode,
        "frame_count": point.entry.frame_count,
        "sampling": point.entry.sampling,
        record.benchmark.headline: round(point.score.value, 6),
        "interval": [round(point.score.low, 6), round(point.score.high, 6)],
        "effective_fresh_frames": round(point.fresh_frames, 6),
        "distinct_policies": len(choice.trade_off.policies),
        "equivalent_runs": [entry.run.record.name for entry in choice.winner.equivalents],
        "notes": choice.notes,
    }
    # Comments, since Hydra passes every key to the planner. JSON keeps each value on its one line.
    header = [
        "Written by `vlmx select`. Provenance:",
        *(f"{key}: {json.dumps(value)}" for key, value in provenance.items()),
    ]
    planner = yaml.safe_dump(dict(run.config.get("planner") or default_planner()), sort_keys=False)
    return "".join(f"# {line}\n" for line in header) + planner
