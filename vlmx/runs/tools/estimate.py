"""How long a run will take, from timing a few of its clips."""

import time
from collections.abc import Sequence
from statistics import fmean

from vlmx.core.errors import ItemError
from vlmx.runs.clip_rows import ClipItems, Examiner

_QUESTIONS_TIMED = 3


def estimate_seconds(examiner: Examiner, clips_by_length: Sequence[ClipItems], sample_count: int) -> float:
    """A clip's first question pays for its frames, so first and further questions are timed apart."""
    count = min(sample_count, len(clips_by_length))
    first: list[float] = []
    further: list[float] = []
    for number in range(count):
        clip, items = clips_by_length[int((number + 0.5) / count * len(clips_by_length))]
        seconds, start = first, time.perf_counter()
        for row in examiner.rows(clip, items[:_QUESTIONS_TIMED]):
            if row["error"] is not None:
                raise ItemError(f"Item {row['item_id']} failed: {row['error']}")
            seconds.append(time.perf_counter() - start)
            seconds, start = further, time.perf_counter()
    further_count = sum(len(items) - 1 for _, items in clips_by_length)
    return len(clips_by_length) * fmean(first) + further_count * fmean(further or first)
