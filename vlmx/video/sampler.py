"""A run's rule for which frames of a clip are taken, and at what size."""

from dataclasses import dataclass

from vlmx.core.protocols import Sampling
from vlmx.core.records import Clip
from vlmx.core.settings import Settings
from vlmx.video.choose import ChosenFrames, choose, choose_by_rate
from vlmx.video.fit import Canvas, Fit
from vlmx.video.index import VideoIndex
from vlmx.video.native import NativeRule


@dataclass(frozen=True)
class Sampler:
    count: int
    sampling: Sampling
    size: int
    fit: Fit = "letterbox"
    rate: tuple[float, int | None, int | None] | None = None
    """Frames a second, and the fewest and most frames. It takes the place of `count` and `sampling`."""
    native: NativeRule | None = None
    """It takes the place of `size` and `fit`."""

    @classmethod
    def for_run(
        cls, settings: Settings, sampling: Sampling, size: int, own_rule: NativeRule, letterbox: Fit = "letterbox"
    ) -> "Sampler":
        """`size` and `own_rule` are the model's. A backend that pads nothing says what it does for `letterbox`."""
        return cls(
            settings.frame_count,
            sampling,
            size,
            "crop" if settings.fit == "crop" else letterbox,
            None if settings.fps is None else (settings.fps, settings.min_frames, settings.max_frames),
            own_rule.within(settings) if settings.fit == "native" else None,
        )

    def choose(self, index: VideoIndex, clip: Clip) -> tuple[ChosenFrames, Canvas]:
        chosen = (
            choose_by_rate(index, clip, *self.rate) if self.rate else choose(index, clip, self.count, self.sampling)
        )
        if self.native is None:
            return chosen, Canvas.for_video(index.width, index.height, self.size, self.fit)
        return chosen, Canvas(*self.native.size(index.width, index.height, len(chosen.positions)), stretch=True)
