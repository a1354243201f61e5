"""Holding a backend that reads videos itself to the run's control, as far as its rows show."""

from dataclasses import replace

from vlmx.core.records import Clip, Outcome
from vlmx.core.settings import Control

_REMEDY = "Apply the control in the backend, or subclass vlmx.FrameBackend, which is given vlmx's frames."
_FRAME_ON_SCREEN_S = 1.0  # a window's first frame may have appeared this much before it


def unvouched_note(control: Control) -> str:
    return f"This backend reads the videos itself, so vlmx could not apply control={control} or vouch that it was."


def held_to_control(outcome: Outcome, control: Control | None, clip: Clip) -> Outcome:
    if control is None or outcome.error is not None:
        return outcome
    if contradiction := _contradiction(outcome, control, clip):
        error = f"control={control} was not applied: the backend lists {contradiction}. {_REMEDY}"
        return Outcome(item_id=outcome.item_id, error=error, prompt=outcome.prompt, frame_times_s=outcome.frame_times_s)
    return replace(outcome, warnings=(*outcome.warnings, unvouched_note(control)))


def _contradiction(outcome: Outcome, control: Control, clip: Clip) -> str | None:
    times_s = list(outcome.frame_times_s)
    if len(times_s) > {"blind": 0, "single_frame": 1}.get(control, len(times_s)):
        return f"{len(times_s)} frame(s)"
    if control == "reversed" and times_s != sorted(times_s, reverse=True):
        return "frames whose times do not fall"
    if control == "shuffled" and len(set(times_s)) > 1 and times_s == sorted(times_s):
        return "its frames in their true order"
    if control == "random_reuse" and len(times_s) > 1 and outcome.reuse is None:
        return "no reuse"
    for time_s in times_s if control == "oracle_window" else ():
        if not any(low - _FRAME_ON_SCREEN_S <= time_s <= high + 1e-3 for low, high in clip.focus_s):
            return f"a frame at {time_s:g} s, outside the window"
    return None
