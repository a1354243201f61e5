"""What a model is shown of a clip, under the run's control."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmx.backends.clips import Sample
from vlmx.core.records import Box, Clip, View
from vlmx.core.settings import Settings
from vlmx.store.disk import content_key

_TICKS_PER_S = 1_000_000


@dataclass(frozen=True)
class Numbering:
    """The frames' times as transformers and vLLM take them: numbers at a rate, among the clip's `total` frames.

    A model that is told a rate in place of times gets `fps * len(numbers) / total`: the frames over the clip's length.
    """

    numbers: tuple[int, ...] = ()
    fps: float = 1.0
    total: int = 0
    is_the_videos_own: bool = True
    """False where its rate varies, and microseconds stand in for frame numbers."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Shown:
    """Frames in the order in which the model gets them. None at all under `control=blind`."""

    frame_ids: tuple[str, ...] = ()
    true_times_s: tuple[float, ...] = ()
    boxes: tuple[Box, ...] = ()
    shape: tuple[int, int] = (0, 0)
    """Height and width."""
    duration_s: float
    clip: Clip | None = None
    numbering: Numbering = Numbering()
    """In ascending order, like `view`."""
    warnings: tuple[str, ...] = ()
    pixels: tuple[NDArray[np.uint8], ...] | None = field(default=(), repr=False)
    """[height, width, 3] each. None where the store made them needless, or `packed` took their place."""
    packed: Any = field(default=None, repr=False)

    @property
    def view(self) -> View:
        """What the model is told. Times always ascend, or they would give a shuffled order away."""
        return View(tuple(sorted(self.true_times_s)), self.duration_s)

    def steps(self, frames_per_step: int) -> list[list[int]]:
        """The frames behind each set of visual tokens. A model that takes pairs gets an odd last one twice."""
        last = len(self.frame_ids) - 1
        firsts = range(0, last + 1, frames_per_step)
        return [[min(first + offset, last) for offset in range(frames_per_step)] for first in firsts]

    def grid(self, block_px: int) -> tuple[int, int]:
        return self.shape[0] // block_px, self.shape[1] // block_px


def show(sample: Sample, settings: Settings) -> Shown:
    order = _order(sample.clip, len(sample.frame_ids), settings)
    return Shown(
        frame_ids=tuple(sample.frame_ids[i] for i in order),
        true_times_s=tuple(sample.times_s[i] for i in order),
        boxes=() if sample.boxes is None else tuple(sample.boxes[i] for i in order),
        shape=(sample.canvas.height, sample.canvas.width),
        duration_s=sample.duration_s,
        clip=sample.clip,
        numbering=_numbering(sample, sorted(order)),
        warnings=sample.warnings,
        pixels=None if sample.pixels is None else tuple(sample.pixels[i] for i in order),
    )


def _numbering(sample: Sample, chosen: list[int]) -> Numbering:
    if sample.source_fps is not None:
        return Numbering(tuple(sample.positions[i] for i in chosen), sample.source_fps, sample.pool_frames)
    ticks = tuple(round(sample.times_s[i] * _TICKS_PER_S) for i in chosen)
    return Numbering(ticks, _TICKS_PER_S, max(round(sample.pool_s * _TICKS_PER_S), len(ticks)), False)


def _order(clip: Clip, count: int, settings: Settings) -> list[int]:
    order = list(range(count))
    if settings.control == "reversed":
        order.reverse()
    elif settings.control == "single_frame":
        order = [int(clip_rng(clip, settings.seed).integers(count))]
    elif settings.control == "shuffled":
        rng = clip_rng(clip, settings.seed)
        while count > 1 and order == sorted(order):  # the true order would be no control
            rng.shuffle(order)
    return order


def clip_rng(clip: Clip, seed: int) -> np.random.Generator:
    """Draws that depend on the clip and the seed, not on the machine, the shard or the order of items."""
    return np.random.default_rng(clip_seed(clip, seed))


def clip_seed(clip: Clip, seed: int) -> int:
    return int(content_key(seed, clip.draw_name or clip.path.name, clip.start_s, clip.end_s), 16)
