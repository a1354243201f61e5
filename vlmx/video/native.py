"""`fit=native`: the size at which a model's own processor would take a video's frames."""

import math
from dataclasses import dataclass, replace

from vlmx.core.errors import VideoError
from vlmx.core.settings import Settings


@dataclass(frozen=True, kw_only=True)
class NativeRule:
    """Each side goes to its nearest whole number of blocks, unless the area would then pass a bound."""

    block_px: int
    frames_per_step: int = 1
    """An odd last frame is repeated to fill its step, and counts towards the total."""
    min_pixels: float = 0
    max_pixels: float | None = None
    min_total_pixels: float = 0
    total_pixels: float | None = None
    square_px: int | None = None
    """For a tower that knows only squares, whose processor stretches each frame to one."""

    def within(self, settings: Settings) -> "NativeRule":
        """A bound that the run gives takes the place of the checkpoint's."""
        rule = replace(self, max_pixels=settings.max_pixels or self.max_pixels)
        rule = replace(rule, total_pixels=settings.total_pixels or self.total_pixels)
        return replace(rule, min_pixels=settings.min_pixels, min_total_pixels=0) if settings.min_pixels else rule

    def size(self, width: int, height: int, frame_count: int) -> tuple[int, int]:
        """Where the bounds conflict, the upper one holds, since it is there to bound memory."""
        block, count = self.block_px, frame_count + -frame_count % self.frames_per_step
        if self.square_px is not None:
            width = height = self.square_px
        if self.total_pixels is not None and self.total_pixels < count * block**2:
            raise VideoError(
                f"{frame_count} frames take at least {count * block**2} pixels, and the clip's budget is "
                f"{self.total_pixels:.0f}. Raise total_pixels, or take fewer frames."
            )
        most = min(self.max_pixels or math.inf, (self.total_pixels or math.inf) / count)
        least = max(self.min_pixels, self.min_total_pixels / count)
        sides = [round(side / block) for side in (width, height)]
        if math.prod(sides) * block**2 < least and self.square_px is None:
            sides = [math.ceil(side * math.sqrt(least / (height * width)) / block) for side in (width, height)]
        if math.prod(sides) * block**2 > most:
            sides = [math.floor(side / math.sqrt(height * width / most) / block) for side in (width, height)]
        return max(sides[0], 1) * block, max(sides[1], 1) * block
