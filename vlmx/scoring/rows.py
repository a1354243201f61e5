"""Scoring one row from its raw replies. A run and `rescore` both come through here."""

from collections.abc import Sequence
from typing import Any

from vlmx.core.protocols import BenchmarkInfo
from vlmx.core.records import Interval, Row
from vlmx.scoring.choice import parse_choice
from vlmx.scoring.interval import iou, parse_interval
from vlmx.scoring.official import official_score

FOUND_IOU = 0.5
"""Below this, a grounding answer is a failure of search or of localisation."""
NEARBY_S = 60.0
"""Where no search chose windows, an answer this near the event counts as having found it."""


def score_row(row: Row, benchmark: BenchmarkInfo, cache_mode: str | None = None) -> Row:
    """A copy of `row` with each arm's reading and score, and `match`."""
    scored = dict(row, match=None)
    is_choice = benchmark.task == "choice"
    for arm in ("prediction", "dense"):
        if row[arm] is not None:
            scored[arm] = row[arm] | (_score_choice if is_choice else _score_grounding)(row, row[arm])
    prediction, dense = scored["prediction"], scored["dense"]
    if prediction is not None and benchmark.official_rule is not None:
        rule, text = benchmark.official_rule, prediction["text"]
        scores = [official_score(rule, text, row["options"], row["answer_index"], true) for true in true_intervals(row)]
        prediction["official_score"] = max(scores, key=lambda score: score or 0.0)
    if prediction is not None and dense is not None:
        reading = "choice_index" if is_choice else "interval_s"
        both_parsed = not (prediction["parse_failure"] or dense["parse_failure"])
        # `identity` asks whether the harness changes a reply, which equal texts settle whatever they say.
        is_same = cache_mode == "identity" and not both_parsed and prediction["text"] == dense["text"]
        scored["match"] = is_same or (both_parsed and prediction[reading] == dense[reading])
    return scored


def arm_score(row: Row, arm: str = "prediction") -> float:
    """1 or 0 for a choice, IoU for grounding, and 0 for an error."""
    reply = row[arm]
    return 0.0 if reply is None else float(reply["correct"] if "correct" in reply else reply["iou"])


def true_intervals(row: Row) -> list[Interval]:
    return [row["answer_interval_s"], *row.get("other_intervals_s", ())]


def overlaps_truth(windows_s: Sequence[Sequence[float]], row: Row) -> bool:
    return any(start <= true[1] and true[0] <= end for start, end in windows_s for true in true_intervals(row))


def _score_choice(row: Row, reply: dict[str, Any]) -> dict[str, Any]:
    logprobs = reply.get("option_logprobs")
    if logprobs:  # known outright, and its bare letter could be mistaken for another option's text
        index = logprobs.index(max(logprobs))
    else:
        index = parse_choice(reply["text"], row["options"], truncated=reply.get("truncated", False))
    return {
        "parse_failure": index is None,
        "choice_index": index,
        "correct": index is not None and index == row["answer_index"],
    }


def _score_grounding(row: Row, reply: dict[str, Any]) -> dict[str, Any]:
    parsed = parse_interval(reply["text"], truncated=reply.get("truncated", False))
    interval = parsed or reply.get("fallback_interval_s")
    score = 0.0 if interval is None else max(iou(interval, true) for true in true_intervals(row))
    return {
        "parse_failure": parsed is None,
        "used_fallback": parsed is None and interval is not None,
        "interval_s": None if interval is None else list(interval),
        "iou": score,
        "failure": None if score >= FOUND_IOU else _failure(row, interval),
    }


def _failure(row: Row, interval: Interval | None) -> str:
    windows = row.get("windows_s")
    if windows and not overlaps_truth(windows, row):
        return "search"
    if interval is None:
        return "parse"
    near = [(interval[0] - NEARBY_S, interval[1] + NEARBY_S)]
    return "localisation" if windows or overlaps_truth(near, row) else "search"
