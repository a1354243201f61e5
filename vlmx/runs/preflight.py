"""Refusals that need no model."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlmx.core.errors import UsageError, VideoError
from vlmx.core.protocols import BackendInfo, Benchmark, BenchmarkInfo
from vlmx.core.records import Item
from vlmx.core.settings import Settings


def require_fit(settings: Settings, benchmark: BenchmarkInfo) -> None:
    if benchmark.task == "grounding" and settings.answer_mode == "option_logprobs":
        raise UsageError(
            f"answer_mode=option_logprobs needs options, and {benchmark.name} asks for times. "
            "Use answer_mode=generation."
        )
    if benchmark.task == "choice" and settings.control == "oracle_window":
        raise UsageError(f"control=oracle_window needs true intervals, and {benchmark.name} has none. Leave it out.")


def require_honoured(settings: Settings, backend: BackendInfo) -> None:
    """A backend written before these settings existed would pass over them in silence."""
    if settings.reducer is not None and not backend.applies_control:
        raise UsageError("A reducer needs the model's features, and this backend gives vlmx none. Use reducer=none.")
    if settings.timed and not backend.environment.get("timed"):
        raise UsageError("timed=true needs a model in this process, whose stages vlmx can time. Leave it out.")


def require_clean(environment: Mapping[str, Any]) -> None:
    if changed := environment["git_changed_files"]:
        files = ", ".join(changed[:3]) + (f" and {len(changed) - 3} more" if len(changed) > 3 else "")
        raise UsageError(
            f"The vlmx checkout is dirty: it has uncommitted changes ({files}), so no commit would reproduce this "
            "run. Commit them, or set allow_dirty=true."
        )


def require_gold(items: Sequence[Item], benchmark: BenchmarkInfo) -> None:
    """Catches a new benchmark's slips, which would otherwise just lower its scores."""
    for item in items:
        if benchmark.task == "choice" and item.answer_index not in range(len(item.options)):
            raise UsageError(f"Item {item.item_id} needs options, and an answer_index from 0 that is among them.")
        if benchmark.task == "grounding" and (item.interval_s is None or item.options):
            raise UsageError(f"Item {item.item_id} needs an interval_s and no options, as its benchmark is grounding.")


def require_expected_duration(item: Item, duration_s: float) -> None:
    expected_s = item.extra.get("expected_duration_s")
    if expected_s and abs(duration_s - expected_s) > max(5, 0.01 * expected_s):
        raise VideoError(
            f"{item.clip.path} lasts {duration_s:.0f} s, but the benchmark's video lasts {expected_s:.0f} s. "
            "It is cut short or another video: fetch it again."
        )


def items_without_video(items: Sequence[Item]) -> list[Item]:
    absent = {path for path in {item.clip.path for item in items} if not path.exists()}
    return [item for item in items if item.clip.path in absent]


def missing_videos_error(missing: Sequence[Item], benchmark: Benchmark) -> UsageError:
    paths = list(dict.fromkeys(str(item.clip.path) for item in missing))
    listed = ", ".join(paths[:3]) + (f" and {len(paths) - 3} more, which `check` lists" if len(paths) > 3 else "")
    return UsageError(
        f"Videos are missing for {len(missing)} item(s): {listed}. {benchmark.missing_video_remedy(missing[0])} "
        "To go on without them, set allow_missing=true: their items then count as errors."
    )
