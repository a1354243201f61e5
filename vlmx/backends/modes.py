"""What any model in this process refuses, notes and records of a run's settings."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from vlmx.core.errors import UsageError
from vlmx.core.protocols import Planner
from vlmx.core.settings import CacheMode, Settings
from vlmx.video.sampler import Sampler

_RESIZES = {"letterbox": "bicubic letterbox on black", "crop": "bicubic centre crop", "native": "bicubic, whole blocks"}
ROOM_TO_THINK = 256


def default_mode(settings: Settings) -> CacheMode:
    """A reducer is a rival to the planner, so it runs without one unless told otherwise."""
    return "default" if settings.reducer is None else "dense"


def refuse_conflicts(settings: Settings, *, thinking: bool) -> None:
    mode, control = settings.cache_mode, settings.control
    if control == "random_reuse" and mode in ("dense", "identity"):
        raise UsageError(f"control=random_reuse needs a plan, and cache_mode={mode} has none. Use cache_mode=default.")
    if control == "blind" and (mode == "sparse" or settings.drops_tokens):
        what = f"cache_mode={mode}" if settings.reducer is None else "a reducer"
        raise UsageError(f"control=blind shows no frame for {what} to work on. Use cache_mode=dense reducer=none.")
    if settings.reducer is not None and mode not in ("dense", "default"):
        raise UsageError(
            f"A reducer works on the whole tower's output, which cache_mode={mode} does not leave it. "
            "Leave out cache_mode, or use reducer=none."
        )
    if settings.timed and mode == "identity":
        raise UsageError("cache_mode=identity compares logits, and its stock arm is not timed. Leave out timed=true.")
    if mode == "identity" and not settings.dense_reference:
        raise UsageError("cache_mode=identity is a comparison of two arms. Leave out dense_reference=false.")
    if thinking and settings.answer_mode == "option_logprobs":
        raise UsageError("answer_mode=option_logprobs leaves no room for model.thinking=true. Turn one of them off.")


def mode_notes(settings: Settings, planner: Planner | None, *, thinking: bool) -> Iterator[str]:
    if planner is not None and settings.cache_mode in ("dense", "identity"):
        yield f"cache_mode={settings.cache_mode} bypasses the planner and its settings."
    if thinking and settings.max_tokens < ROOM_TO_THINK:
        yield f"Thoughts count towards max_tokens={settings.max_tokens}, so most replies will be cut short."


def described_sizing(sampler: Sampler, settings: Settings) -> dict[str, Any]:
    sizing = asdict(sampler.native) if sampler.native else {"frame_size": sampler.size}
    return {"resize": _RESIZES[settings.fit], **sizing}
