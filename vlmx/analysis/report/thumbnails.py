"""The frames that a model saw, as tiles, with the reused blocks tinted."""

import io
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlmx.core.errors import VideoError
from vlmx.core.records import Clip, Frame, Row
from vlmx.runs.folder.rows import fresh_blocks
from vlmx.video.decoder import Decoder
from vlmx.video.fit import Canvas

TINT_RGB = (0, 114, 255)
_TINT_OPACITY = 0.45
_SIZE_PX = 192
_MAX_FRAMES = 16


@dataclass(frozen=True)
class Tile:
    jpeg: bytes
    caption: str


@dataclass(frozen=True)
class Strip:
    tiles: tuple[Tile, ...]
    note: str = ""
    """Why frames are missing."""


class Thumbnails:
    """Decodes each set of frames once, and starts on no more after `budget_s` of decoding."""

    def __init__(self, decoder: Decoder, budget_s: float) -> None:
        self._decoder, self._seconds_left = decoder, budget_s
        self._decoded: dict[tuple[Clip, tuple[float, ...], Canvas], list[Frame] | str] = {}
        self.n_missing = 0

    def strip(self, row: Row, fit: str = "letterbox") -> Strip:
        count = len(row["frame_times_s"])
        if not count:
            return Strip((), "The row records no frames.")
        places = np.linspace(0, count - 1, min(count, _MAX_FRAMES)).round().astype(int)
        times_s = tuple(row["frame_times_s"][place] for place in places)
        key = Clip(Path(row["video"]), folder_fps=row["folder_fps"]), times_s, _canvas(row, fit)
        if key not in self._decoded:
            self._decoded[key] = self._decode(*key)
        frames, fresh = self._decoded[key], fresh_blocks(row)
        if isinstance(frames, str):
            self.n_missing += 1
            return Strip((), f"No frames: {frames}")
        tiles = [tinted(f, None if fresh is None else fresh[at]) for f, at in zip(frames, places, strict=True)]
        captions = [f"{place}: {time_s:.2f} s" for place, time_s in zip(places, times_s, strict=True)]
        note = f"{len(places)} of {count} frames are shown." * (len(places) < count)
        return Strip(tuple(map(Tile, map(_jpeg, tiles), captions)), note)

    def _decode(self, clip: Clip, times_s: tuple[float, ...], canvas: Canvas) -> list[Frame] | str:
        if self._seconds_left <= 0:
            return "the time for decoding ran out. Raise thumbnail_budget_s to see them."
        started_s = time.monotonic()
        try:
            return self._decoder.frames_at(clip, times_s, canvas)
        except VideoError as error:
            return str(error)
        finally:
            self._seconds_left -= time.monotonic() - started_s


def _canvas(row: Row, fit: str) -> Canvas:
    """The run's own in small, so that a plan's grid falls where it did."""
    if fit != "native" or not (shape := row.get("frame_shape")):
        return Canvas(_SIZE_PX, _SIZE_PX, crop=fit == "crop")
    height, width = (max(1, round(side * _SIZE_PX / max(shape))) for side in shape)
    return Canvas(width, height, stretch=True)


def tinted(frame: Frame, fresh: NDArray[np.bool_] | None) -> NDArray[np.uint8]:
    """The picture without its padding. A plan's grid covers the whole frame, padding included."""
    pixels = frame.pixels
    if fresh is not None:
        rows, columns = ((2 * np.arange(n) + 1) * b // (2 * n) for n, b in zip(pixels.shape, fresh.shape, strict=False))
        blended = (1 - _TINT_OPACITY) * pixels + _TINT_OPACITY * np.array(TINT_RGB)
        pixels = np.where(fresh[np.ix_(rows, columns)][..., None], pixels, blended).astype(np.uint8)
    top, left, bottom, right = frame.box
    return pixels[top:bottom, left:right]


def _jpeg(pixels: NDArray[np.uint8]) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=72, optimize=True)
    return buffer.getvalue()
