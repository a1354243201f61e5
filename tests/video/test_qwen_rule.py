"""`frame_rule=qwen_vl_utils`, against what qwen_vl_utils 0.0.14 gave for the same requests."""

from pathlib import Path

import numpy as np
import pytest

from vlmx import Clip, Settings
from vlmx.video.index import VideoIndex
from vlmx.video.native import NativeRule
from vlmx.video.sampler import Sampler

LMMS_EVAL = {"frame_count": 32, "min_pixels": 200704, "max_pixels": 1605632}
MVP = {"frame_count": 16, "min_pixels": 3136, "max_pixels": 151200}
REPORT = {"fps": 2, "max_frames": 512, "min_pixels": 3584, "max_pixels": 401408, "total_pixels": 19267584}
TIGHT = {"fps": 0.5, "min_frames": 5, "max_frames": 33, "total_pixels": 2_000_000}


def sample(count, fps, width, height, block_px, settings):
    times_s = np.arange(count) / fps
    index = VideoIndex(times_s=times_s, duration_s=count / fps, width=width, height=height, constant_fps=fps)
    settings = Settings(fit="native", frame_rule="qwen_vl_utils", **settings)
    sampler = Sampler.for_run(settings, "uniform", 560, NativeRule(block_px=block_px, max_pixels=5000))
    return sampler.choose(index, Clip(Path("a.mp4")))


@pytest.mark.parametrize(
    ("video", "block_px", "settings", "frames", "size"),
    [
        ((300, 30, 1280, 720), 28, LMMS_EVAL, (32, 10, 4784), (1008, 560)),
        ((300, 30, 1280, 720), 32, LMMS_EVAL, (32, 10, 4784), (1152, 640)),
        ((120, 30000 / 1001, 176, 144), 32, LMMS_EVAL, (32, 4, 1904), (512, 416)),
        ((300, 30, 1280, 720), 28, MVP, (16, 20, 2392), (504, 280)),
        ((300, 30, 1280, 720), 1, MVP, (16, 20, 2392), (504, 280)),
        ((108000, 30, 1280, 720), 32, REPORT, (512, 211, 27647742), (352, 192)),
        ((345, 30, 720, 1280), 32, REPORT, (22, 16, 3784), (448, 832)),
        ((20, 30, 1280, 720), 32, REPORT, (4, 6, 38), (832, 448)),
        ((108000, 30, 1920, 1080), 28, {"fps": 2}, (768, 141, 41471614), (644, 336)),
        ((3000, 25, 640, 360), 28, TIGHT, (32, 97, 47984), (448, 252)),
    ],
)
def test_frames_and_sizes_are_those_of_qwen_vl_utils(video, block_px, settings, frames, size):
    """`frames` is their count, the second position and the sum of the positions."""
    chosen, canvas = sample(*video, block_px, settings)
    assert (len(chosen.positions), chosen.positions[1], sum(chosen.positions)) == frames
    assert (canvas.width, canvas.height) == size and not chosen.warnings


@pytest.mark.parametrize(
    ("held", "asked", "taken", "flag"), [(100, 3, 4, "counts as 4"), (11, 32, 10, "10 of 32"), (1, 32, 1, "1 of 32")]
)
def test_a_count_that_cannot_be_met_is_flagged(held, asked, taken, flag):
    chosen, _ = sample(held, 30, 64, 64, 28, {"frame_count": asked})
    assert len(chosen.positions) == taken and flag in chosen.warnings[0]
