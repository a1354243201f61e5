"""A run's rule for which frames of a clip are taken, and at what size."""

from dataclasses import dataclass

from vlmx.core.protocols import Sampling
from vlmx.core.records import Clip
from vlmx.video.choose import ChosenFrames, choose
from vlmx.video.fit import Canvas, Fit
from vlmx.video.index import VideoIndex


@dataclass(frozen=True)
class Sampler:
    count: int
    sampling: Sampling
    size: int
    fit: Fit = "letterbox"

    def choose(self, index: VideoIndex, clip: Clip) -> tuple[ChosenFrames, Canvas]:
        chosen = choose(index, clip, self.count, self.sampling)
        return chosen, Canvas.for_video(index.width, index.height, self.size, self.fit)
