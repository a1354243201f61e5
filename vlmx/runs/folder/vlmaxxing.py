"""Reading a result file of VLMaxxing's as a run. Its raw replies are scored again by our parser."""

import json
import re
import string
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vlmx.core.errors import UsageError
from vlmx.core.protocols import BenchmarkInfo
from vlmx.core.records import Clip, Item, Outcome, Prediction, Prompt, Row
from vlmx.core.values import digest
from vlmx.runs.folder.files import Run
from vlmx.runs.folder.identity import flatten
from vlmx.runs.folder.record import RunRecord
from vlmx.runs.folder.rows import unscored_row
from vlmx.runs.folder.summary import summarise, tally_for
from vlmx.scoring.rows import score_row

_FULL_ITEM_COUNTS = {"tomato": 1484, "mvbench": 4000, "videomme": 2700}
_INSTRUCTION = "\nAnswer with one letter only."


def load_vlmaxxing(path: Path) -> Run:
    lines = _read_lines(path)
    first = lines[0][1]
    name = str(first.get("benchmark", "vlmaxxing"))
    info = BenchmarkInfo(
        name=name, protocol="vlmaxxing", official_rule="vlmaxxing", full_item_count=_FULL_ITEM_COUNTS.get(name)
    )
    rows = []
    for position, (number, line) in enumerate(lines):
        try:
            rows.append(score_row(_row(line, position), info))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise _not_vlmaxxing(path, f"line {number} lacks or misstates {error}") from None
    if len({row["item_id"] for row in rows}) < len(rows):
        raise UsageError(f"{path} holds an item more than once. Keep one line an item.")
    planner = {**first.get("planner", {}), "refresh_interval": first.get("refresh_interval") or 0}
    config: dict[str, Any] = {"benchmark": {"protocol": "vlmaxxing"}, "planner": planner}
    config |= {key: first.get(key) for key in ("cache_mode", "frame_count")}
    record = RunRecord(
        run_id=digest(line for _, line in lines),
        name=path.stem,
        started_at=datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="seconds"),
        benchmark=info,
        cache_mode=first.get("cache_mode", "default"),
        settings=flatten(config),
        n_planned=len(rows),
        n_selected=len(rows),
        environment={"imported_from": path.name},
        notes=("Imported from VLMaxxing: the replies are its own, and the scores are by vlmx's parser.",),
    )
    summary = summarise(record, tally_for(record, rows))
    return Run(path=path, config=config, summary=summary, record=record, rows=lambda: iter(rows))


def _read_lines(path: Path) -> list[tuple[int, dict[str, Any]]]:
    lines = []
    with path.open("rb") as file:
        for number, text in enumerate(file, start=1):
            if not text.strip():
                continue
            try:
                lines.append((number, dict(json.loads(text))))
            except (ValueError, TypeError):
                raise _not_vlmaxxing(path, f"line {number} is not a JSON object") from None
    if not lines:
        raise _not_vlmaxxing(path, "it is empty")
    return lines


def _not_vlmaxxing(path: Path, cause: str) -> UsageError:
    return UsageError(f"{path} is not a result file of VLMaxxing's: {cause}. Give its .jsonl file, or a run folder.")


def _row(line: dict[str, Any], position: int) -> Row:
    question, options = _split_prompt(line["question"])
    if line["answer_index"] not in range(len(options)):
        raise ValueError("its options or answer_index")
    item = Item(
        item_id=line["item_id"],
        clip=Clip(Path(line["video_path"])),
        question=question,
        options=options,
        answer_index=line["answer_index"],
        group=line["group"],
    )
    outcome = Outcome(
        item_id=item.item_id,
        prompt=Prompt(line["question"]),
        prediction=Prediction(line["cached"]["text"]),
        dense=Prediction(line["dense"]["text"]),
        feature_cache_hit=line.get("feature_cache_hit"),
    )
    row = unscored_row(item, outcome, position=position, pair_size=0, duration_s=None, is_imported=True)
    for arm in ("prediction", "dense"):
        row[arm]["timing_s"] = None  # it records one time an arm, which does not split into our stages
    ratio, frames = line.get("reuse_ratio_mean_active", line.get("reuse_ratio_mean")), line["frame_count"]
    return row | {
        "reuse_ratio_mean": ratio,
        "reuse_ratio_mean_raw": line.get("reuse_ratio_mean_raw"),
        "effective_fresh_frames": 1 + (frames - 1) * (1 - (ratio or 0)),
    }


def _split_prompt(prompt: str) -> tuple[str, tuple[str, ...]]:
    """The options begin at the last line that starts with `A. `, since a question may hold a list of its own."""
    question, _, rest = prompt.removesuffix(_INSTRUCTION).rpartition("\nA. ")
    options = []
    for letter in string.ascii_uppercase[1:]:
        option, *more = re.split(rf"\n{letter}\. ", rest, maxsplit=1)
        options.append(option)
        if not more:
            break
        rest = more[0]
    return question, tuple(options)
