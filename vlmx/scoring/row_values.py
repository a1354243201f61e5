"""What one scored row adds to each metric."""

import math

import numpy as np

from vlmx.core.protocols import BenchmarkInfo
from vlmx.core.records import Row
from vlmx.scoring.rows import arm_score, overlaps_truth, true_intervals
from vlmx.scoring.spread import letter_counts

RECALL_THRESHOLDS = (0.3, 0.5, 0.7)
ARM_PREFIXES = {"prediction": "", "dense": "dense_"}
_PLACES = 2000


def item_metric(benchmark: BenchmarkInfo) -> str:
    return "accuracy" if benchmark.task == "choice" else "miou"


def reaches(iou: float, threshold: float) -> bool:
    """The margin keeps an IoU that is exactly at the threshold from being rounded below it."""
    return iou >= threshold - 1e-9


def averaged_values(row: Row, benchmark: BenchmarkInfo) -> dict[str, float]:
    """An error row gives 0 to both arms' scores, so that it stays in every denominator."""
    score_name, values = item_metric(benchmark), {"agreement": float(bool(row["match"]))}
    for arm, prefix in ARM_PREFIXES.items():
        reply, score = row[arm] or {}, arm_score(row, arm)
        by_name = {score_name: score, "parse_failure_rate": float(reply.get("parse_failure", False))}
        if benchmark.task == "grounding":
            by_name |= {f"recall_at_{level}": float(reaches(score, level)) for level in RECALL_THRESHOLDS}
            by_name |= {
                f"{kind}_failure_rate": float(reply.get("failure") == kind) for kind in ("search", "localisation")
            }
            by_name["fallback_rate"] = float(reply.get("used_fallback", False))
        if "visual_tokens" in reply:
            by_name["visual_tokens"] = reply["visual_tokens"]
        values |= {prefix + name: value for name, value in by_name.items()}
    optional = {name: row.get(name) for name in ("reuse_ratio_mean", "reuse_ratio_mean_raw", "effective_fresh_frames")}
    optional[f"chance_{score_name}"] = _chance(row)
    if benchmark.official_rule is not None:
        optional[f"official_{score_name}"] = 0.0 if row["prediction"] is None else row["prediction"]["official_score"]
    if benchmark.task == "grounding":
        windows = row.get("windows_s") or []
        values["window_recall"] = float(overlaps_truth(windows, row))
        values["window_recall_at_1"] = float(overlaps_truth(windows[:1], row))
    return values | {name: value for name, value in optional.items() if value is not None} | row.get("means", {})


def summed_values(row: Row, benchmark: BenchmarkInfo) -> dict[str, float]:
    reply = row["prediction"] or {}
    values: dict[str, float] = {
        "n_items": 1,
        "n_errors": row["status"] == "error",
        "n_parse_failures": reply.get("parse_failure", False),
        "n_truncated": reply.get("truncated", False),
        "n_flagged": bool(row.get("warnings")),
        "feature_cache_hits": row["feature_cache_hit"] is True,
        "feature_cache_misses": row["feature_cache_hit"] is False,
        "answer_cache_hits": bool(row["answer_cache_hit"]),
    }
    if benchmark.task == "grounding":
        values["n_fallbacks"] = reply.get("used_fallback", False)
    if benchmark.official_rule is not None and reply:
        official = reply["official_score"]
        values["official_rows_dropped"] = official is None
        values["official_rows_differ"] = official is None or not math.isclose(official, arm_score(row))
    for arm, prefix in ARM_PREFIXES.items():
        for stage, seconds in ((row[arm] or {}).get("timing_s") or {}).items():
            values[f"{prefix}time_s/{stage}"] = seconds
    return values | letter_counts(row) | row.get("counts", {})


def _chance(row: Row) -> float | None:
    """A uniform guess among the options, or an interval of the event's own length placed at random."""
    if row["options"]:
        return 1 / len(row["options"])
    if not row.get("duration_s"):
        return None
    if row.get("other_intervals_s"):
        return _chance_of_best(row)
    start, end = row["answer_interval_s"]
    length, before, after = end - start, max(start, 0), max(row["duration_s"] - end, 0)
    if length <= 0 or before + after <= 0:
        return float(length > 0)
    # IoU at a shift d is (length - d) / (length + d); this is its integral on each side.
    reach = (min(room / length, 1) for room in (before, after))
    return float(length * sum(2 * math.log1p(share) - share for share in reach) / (before + after))


def _chance_of_best(row: Row) -> float:
    """The same over a grid of places, for the length of each true interval in turn."""
    starts, ends = np.array(true_intervals(row), dtype=float).T[:, :, None]  # [intervals, 1]
    places, means = (np.arange(_PLACES) + 0.5) / _PLACES, []
    for length in (ends - starts).ravel():
        guesses = places * max(row["duration_s"] - length, 0)
        overlaps = (np.minimum(guesses + length, ends) - np.maximum(guesses, starts)).clip(0)
        means.append((overlaps / (length + ends - starts - overlaps).clip(1e-9)).max(axis=0).mean())
    return float(np.mean(means))
