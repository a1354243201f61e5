"""A clip as the parts of a chat message, in each transport."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vlmx.backends.clips import ClipReader
from vlmx.backends.stages.controls import Shown, frame_label
from vlmx.backends.vllm.connection import Json
from vlmx.core.errors import UsageError, VideoError
from vlmx.core.records import Clip, View
from vlmx.store.disk import content_key
from vlmx.video.choose import choose

Transport = Literal["frames", "url", "images"]

JPEG_QUALITY = 95
_TICKS_PER_S = 1000
# Left to itself, the model's processor samples again whenever the loader kept every frame.
_NO_RESAMPLING = {"mm_processor_kwargs": {"do_sample_frames": False}}


@dataclass(frozen=True, kw_only=True)
class Media:
    """What goes before the question. A part's `uuid` comes from its content, since the server trusts it blindly."""

    parts: Sequence[Json] = ()
    options: Json = field(default_factory=dict)
    """Fields of the request. They are part of the server's cache key, so every request repeats them."""
    view: View
    warnings: tuple[str, ...] = ()

    def parts_by_id(self) -> list[Json]:
        """For a server that holds the pictures already. Given a URL as well, it would decode them again."""
        return [part | {part["type"]: None} if "uuid" in part else part for part in self.parts]

    def parts_without_ids(self) -> list[Json]:
        return [{name: value for name, value in part.items() if name != "uuid"} for part in self.parts]


def as_frames(shown: Shown) -> Media:
    """One video of our own frames, whose times travel as frame numbers at 1,000 a second."""
    pictures = [_jpeg(frame) for frame in shown.pixels or ()]
    ticks = [round(time_s * _TICKS_PER_S) for time_s in shown.view.frame_times_s]
    gap = (ticks[-1] - ticks[0]) / (len(ticks) - 1) if len(ticks) > 1 else _TICKS_PER_S
    if len(pictures) == 1:  # the server refuses a video of one frame
        pictures, ticks = pictures * 2, ticks * 2
    loading = {
        "num_frames": -1,  # or the server keeps the first 32
        "fps": _TICKS_PER_S,
        "frames_indices": ticks,
        # Models that take a rate in place of times work it out from this total.
        "total_num_frames": max(len(ticks), round(gap * len(ticks))),
        "duration": shown.duration_s,
    }
    part = _part("video_url", f"data:video/jpeg;base64,{','.join(pictures)}", content_key(pictures, loading))
    return replace(as_nothing(shown), parts=[part], options={"media_io_kwargs": {"video": loading}, **_NO_RESAMPLING})


def as_images(shown: Shown, *, tell_times: bool) -> Media:
    parts = []
    for picture, time_s in zip(map(_jpeg, shown.pixels or ()), shown.view.frame_times_s, strict=True):
        if tell_times:
            parts.append({"type": "text", "text": frame_label(time_s)})
        parts.append(_part("image_url", f"data:image/jpeg;base64,{picture}", content_key(picture)))
    return replace(as_nothing(shown), parts=parts)


def as_nothing(shown: Shown) -> Media:
    return Media(view=shown.view)


def as_url(reader: ClipReader, clip: Clip, shown: Shown, frame_count: int) -> Media:
    """The file itself. The server samples it by our uniform rule, so the index gives the times without decoding."""
    if clip.focus_s:
        raise UsageError("model.transport=url sends whole videos, not chosen windows. Use model.transport=frames.")
    if clip.path.is_dir():
        raise VideoError(f"{clip.path} is a folder of pictures, which has no URL. Use model.transport=frames.")
    index = reader.index(clip)
    if choose(index, clip, frame_count).positions != choose(index, Clip(clip.path), frame_count).positions:
        raise VideoError(
            f"This item is about a part of {clip.path}, and model.transport=url would send all of it. "
            "Use model.transport=frames."
        )
    return file_media(clip.path, reader.video_key(clip), frame_count, shown.view)


def file_media(path: Path, video_key: str, frame_count: int, view: View) -> Media:
    # Qwen3-VL's own loader ignores num_frames, and stops at 768 frames.
    loading = {"video_backend": "opencv", "num_frames": frame_count}
    part = _part("video_url", path.resolve().as_uri(), content_key(video_key, loading))
    return Media(parts=[part], options={"media_io_kwargs": {"video": loading}, **_NO_RESAMPLING}, view=view)


def _part(kind: str, url: str, uuid: str) -> Json:
    return {"type": kind, kind: {"url": url}, "uuid": uuid}


def _jpeg(pixels: NDArray[np.uint8]) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()
