"""`cache_mode=pruned` and its rivals at one budget, on pretrained SmolVLM2-500M and the questions of splice.py.

Accuracy runs share the store. Times come from timed runs of one question a clip, each beside its dense arm. Finished
runs in WORK are not run again.
"""

from pathlib import Path
from typing import Any

import numpy as np
from splice import FRAMES, spliced_table
from workload import parser_for

import vlmx
from vlmx.cli.terminal import format_table
from vlmx.reuse.reducers import Evs, RandomTokens
from vlmx.scoring.statistics import difference_interval, score_interval

MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
CLIPS = {"fixed": 15, "moving": 10}


def methods(share: float) -> dict[str, dict[str, Any]]:
    return {
        "dense": {"cache_mode": "dense"},
        "pruned": {"cache_mode": "pruned", "planner": vlmx.BlockPlanner(fresh_share=share)},
        "fewer frames": {"cache_mode": "dense", "frame_count": round(FRAMES * share)},
        "single frame": {"cache_mode": "dense", "control": "single_frame"},
        "evs": {"reducer": Evs(share)},
        "random": {"reducer": RandomTokens(share)},
    }


def run(table: Path, name: str, planner: Any = None, selection: Any = None, **settings: Any) -> vlmx.Run:
    return vlmx.evaluate(
        vlmx.Custom(table),
        vlmx.LocalModel(MODEL),
        table.parent / "runs" / name.replace(" ", "_"),
        planner=planner,
        settings=vlmx.Settings(answer_mode="option_logprobs", feature_cache_dir=table.parent / "store", **settings),
        selection=selection,
        options=vlmx.RunOptions(allow_dirty=True),
    )


def by_clip(found: vlmx.Run, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Each clip's right answers and questions, among the groups whose name holds `part`."""
    scores: dict[str, list[bool]] = {}
    for row in (row for row in found.rows() if part in row["group"]):
        scores.setdefault(row["video_id"], []).append(row["prediction"]["correct"])
    return np.array([sum(each) for each in scores.values()], float), np.array(
        [len(each) for each in scores.values()], float
    )


def accuracy(table: Path, share: float) -> None:
    runs = {name: run(table, f"{name} {share}", dense_reference=False, **each) for name, each in methods(share).items()}
    lines, parts = [], ["", "fixed", "moving", "brief", "order", "change"]
    for name, found in runs.items():
        scores = [by_clip(found, part) for part in parts]
        cells = [
            f"{r.sum() / n.sum():.2f} ({'-'.join(f'{end:.2f}' for end in score_interval([(r, n)]))})" for r, n in scores
        ]
        gaps = []
        for rival in ("dense", "fewer frames"):
            gained, counts = scores[0][0] - by_clip(runs[rival], "")[0], scores[0][1]
            low, high = difference_interval([(gained, counts)])
            gaps.append(f"{100 * gained.sum() / counts.sum():+.0f} ({100 * low:+.0f} to {100 * high:+.0f})")
        lines.append([name, f"{found.metrics['visual_tokens']:.0f}", *cells, *gaps])
    print(format_table(["method", "tokens", "all", *parts[1:], "points on dense", "on fewer frames"], lines))
    print(f"Chance: {runs['dense'].metrics['chance_accuracy']:.3f}")


def speed(table: Path, share: float, clips: int) -> None:
    for footage in CLIPS:
        selection = vlmx.Selection(groups=(f"{footage}, order",), limit=clips)
        for name in ("pruned", "evs")[: 2 if footage == "fixed" else 1]:
            found = run(table, f"timed {name} {footage} {share}", selection=selection, **methods(share)[name]).metrics
            ratios = ", ".join(
                f"{part} {found[f'{part}_speedup']:.2f}x" for part in ("tower", "prefill", "first_question")
            )
            print(
                f"{name}, {footage} camera, {found['visual_tokens'] / found['dense_visual_tokens']:.0%} kept: {ratios}"
            )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--share", type=float, default=0.4)
    parser.add_argument("--timed-clips", type=int, default=2, help="0 measures only accuracy")
    parser.add_argument("--only-speed", action="store_true")
    arguments = parser.parse_args()
    table = spliced_table(arguments.footage_dir, arguments.work, CLIPS)
    if not arguments.only_speed:
        accuracy(table, arguments.share)
    if arguments.timed_clips:
        speed(table, arguments.share, arguments.timed_clips)


if __name__ == "__main__":
    main()
