"""Notes on settings that were given but change nothing, so that equal scores are not taken for a finding."""

from collections.abc import Iterator

from vlmx.core.protocols import Backend, BackendInfo
from vlmx.core.settings import Settings

_NEED_TWO_FRAMES = ("single_frame", "shuffled", "reversed", "random_reuse")
DRAWN_CONTROLS = ("single_frame", "shuffled", "random_reuse", "oracle_window")


def idle_notes(settings: Settings, model: Backend, backend: BackendInfo) -> Iterator[str]:
    count_key = "frame_count" if settings.fps is None else "max_frames"
    most_frames = getattr(settings, count_key) if backend.uses_frame_count else None
    is_control_idle = most_frames == 1 and settings.control in _NEED_TWO_FRAMES
    if is_control_idle:
        yield f"control={settings.control} changes nothing with {count_key}=1. Take more frames."
    if settings.control != "oracle_window" and (given := settings.changed("oracle_margin_s")):
        yield f"{given[0]} changes nothing without control=oracle_window."
    has_one_order = settings.control == "shuffled" and most_frames == 2  # a shuffle is never the true order
    control_draws = settings.control in DRAWN_CONTROLS and not is_control_idle and not has_one_order
    reducer_draws = settings.reducer is not None and getattr(settings.reducer, "draws", True)
    if settings.changed("seed") and not (control_draws or reducer_draws or settings.temperature):
        unless = "" if type(model).__module__.startswith("vlmx.") else ", unless your backend reads it"
        yield (
            f"The seed changes nothing{unless}: no temperature, control or reducer draws at random in this run, "
            "so runs that differ only in it are not independent repeats."
        )
