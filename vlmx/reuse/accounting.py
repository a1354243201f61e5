"""What a plan means: where each feature comes from, and how much was reused."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vlmx.core.records import Box, Reuse


def source_steps(fresh: NDArray[np.bool_]) -> NDArray[np.int64]:
    """For each step and block, the step at which its feature was computed. Reuse chains back to it."""
    steps = np.arange(len(fresh), dtype=np.int64)[:, None, None]
    return np.maximum.accumulate(np.where(fresh, steps, 0), axis=0)


def inside_picture(boxes: Sequence[Box], grid: tuple[int, ...], block_px: int) -> NDArray[np.bool_]:
    """Which blocks hold no padding, as [frames, block rows, block columns]."""
    top, left, bottom, right = np.array(boxes).T[:, :, None, None]
    y, x = np.arange(grid[0])[:, None] * block_px, np.arange(grid[1]) * block_px
    return (y >= top) & (y + block_px <= bottom) & (x >= left) & (x + block_px <= right)


def account(fresh: NDArray[np.bool_], boxes: Sequence[Box], block_px: int, frames_per_step: int) -> Reuse:
    """Measure a plan over the real frames, one a box, so that a frame repeated to fill a step never counts."""
    by_frame = np.repeat(fresh, frames_per_step, axis=0)[: len(boxes)]
    counted = _counted_blocks(boxes, fresh.shape[1:], block_px)
    reused_share = (~by_frame & counted).sum(axis=(1, 2)) / counted.sum(axis=(1, 2))
    stale_for = np.arange(len(boxes))[:, None, None] - source_steps(by_frame)
    has_later_frames = len(boxes) > 1
    return Reuse(
        ratio_mean=float(reused_share[1:].mean()) if has_later_frames else None,
        ratio_mean_raw=float((~by_frame[1:]).mean()) if has_later_frames else None,
        fresh_share_by_frame=tuple((1 - reused_share).tolist()),
        longest_stale_run=int(stale_for[counted].max()),
        fresh=by_frame,
        block_px=block_px,
    )


def scatter_at_random(
    fresh: NDArray[np.bool_], boxes: Sequence[Box], block_px: int, frames_per_step: int, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """The same number of fresh blocks at each step, on random blocks of the picture."""
    scattered = fresh.copy()
    for step, counted in enumerate(_counted_blocks(boxes[::frames_per_step], fresh.shape[1:], block_px)):
        scattered[step][counted] = rng.permutation(fresh[step][counted])
    return scattered


def touching_picture(boxes: Sequence[Box], grid: tuple[int, ...], block_px: int) -> NDArray[np.bool_]:
    """Which blocks are not all padding."""
    reach = block_px - 1
    widened = [(top - reach, left - reach, bottom + reach, right + reach) for top, left, bottom, right in boxes]
    return inside_picture(widened, grid, block_px)


def _counted_blocks(boxes: Sequence[Box], grid: tuple[int, ...], block_px: int) -> NDArray[np.bool_]:
    """Blocks wholly inside the picture; for a picture too thin to hold one, the blocks that it touches."""
    inside = inside_picture(boxes, grid, block_px)
    return np.where(inside.any(axis=(1, 2), keepdims=True), inside, touching_picture(boxes, grid, block_px))
