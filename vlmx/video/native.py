"""`fit=native`: the size at which a model's own processor would take a video's frames."""

import math
from dataclasses import dataclass, replace

from vlmx.core.errors import VideoError
from vlmx.core.settings import Settings

# qwen_vl_utils 0.0.14: its default block, and its bounds in visual tokens.
_QWEN_BLOCK_PX = 28
_QWEN_LEAST_A_FRAME, _QWEN_MOST_A_FRAME, _QWEN_TOTAL = 128, 768, 115_200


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


@dataclass(frozen=True, kw_only=True)
class QwenUtilsRule(NativeRule):
    """qwen_vl_utils' sizes: a pair of frames counts once towards the total, and a frame has a cap of its own."""

    @classmethod
    def in_place_of(cls, own: NativeRule) -> "QwenUtilsRule":
        """It reads none of the checkpoint's bounds. A block of one pixel stands for a model that is not known."""
        block = own.block_px if own.block_px > 1 else _QWEN_BLOCK_PX
        least = 0 if own.square_px else _QWEN_LEAST_A_FRAME * block**2
        return cls(block_px=block, min_pixels=least, total_pixels=_QWEN_TOTAL * block**2, square_px=own.square_px)

    def size(self, width: int, height: int, frame_count: int) -> tuple[int, int]:
        """The lower bound holds against the total, and a frame that was enlarged to reach it is not reduced again."""
        block = self.block_px
        if self.square_px is not None:
            width = height = self.square_px
        share = min(_QWEN_MOST_A_FRAME * block**2, (self.total_pixels or math.inf) / frame_count * 2)
        most = min(self.max_pixels or math.inf, max(share, int(self.min_pixels * 1.05)))
        sides = [max(round(side / block), 1) for side in (width, height)]
        least, area = min(self.min_pixels, most), math.prod(sides) * block**2
        if area > most:
            sides = [math.floor(side / math.sqrt(height * width / most) / block) for side in (width, height)]
        elif area < least and self.square_px is None:
            sides = [math.ceil(side * math.sqrt(least / (height * width)) / block) for side in (width, height)]
        return max(sides[0], 1) * block, max(sides[1], 1) * block
