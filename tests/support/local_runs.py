"""Local models on drawn clips."""

import json

import numpy as np
import pytest
import torch

import vlmx
from vlmx.video.write import write_video

FAMILIES = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
FRAME_SIZES = {"smolvlm": 128, "qwen2_vl": 112, "qwen2_5_vl": 140, "qwen3_vl": 128, "qwen3_5": 128}
QUESTIONS = ["What moves?", "Is the light on, or is it off?", "Why?"]
ACCELERATORS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
DEVICES = ["cpu"] + [
    pytest.param(name, marks=pytest.mark.skipif(not present, reason=f"no {name} device"))
    for name, present in ACCELERATORS.items()
]


def moving_patch(path, seed=0, count=8, size=128):
    """A still, textured picture with a bright patch that moves along its top."""
    background = np.random.default_rng(seed).integers(0, 200, (8, 8, 3), dtype=np.uint8)
    frames = np.stack([background.repeat(size // 8, axis=0).repeat(size // 8, axis=1)] * count)
    for number, frame in enumerate(frames):
        frame[4:28, 12 * number : 12 * number + 24] = 255
    write_video(path, frames, fps=2)
    return vlmx.Clip(path)


def ask(
    model,
    clip,
    store,
    *,
    questions=QUESTIONS,
    options=("yes", "no", "maybe"),
    planner=None,
    task="choice",
    prompt=vlmx.Prompt,
    **settings,
):
    """Outcomes by question."""
    settings = vlmx.Settings(**{"max_tokens": 4, "frame_count": 5, "feature_cache_dir": store} | settings)
    model.open(settings, vlmx.BenchmarkInfo(name="test", task=task), planner)
    queries = [vlmx.Query(text, text, options, lambda _, text=text: prompt(text)) for text in questions]
    try:
        return {outcome.item_id: outcome for outcome in model.answer(clip, queries)}
    finally:
        model.close()


def logprobs_of(model, clip, store, arm="prediction", **arguments):
    """One arm's logprobs of 26 letters by question, and the outcomes."""
    outcomes = ask(model, clip, store, answer_mode="option_logprobs", options=("option",) * 26, **arguments)
    assert not any(outcome.error for outcome in outcomes.values()), outcomes
    return {text: np.array(getattr(outcome, arm).option_logprobs) for text, outcome in outcomes.items()}, outcomes


def binding_of(model, task="choice", **settings):
    model.open(vlmx.Settings(feature_replay=False, **settings), vlmx.BenchmarkInfo(name="test", task=task), None)
    model.close()
    return model._placement.binding()


def clips_table(folder, frame_counts=(8, 6, 4), questions=3):
    """Clips of different lengths, with questions of different lengths."""
    rows = []
    for clip, count in enumerate(frame_counts):
        moving_patch(folder / f"{clip}.mp4", seed=clip, count=count)
        for number in range(questions):
            row = {"id": f"{clip}-{number}", "video": f"{clip}.mp4", "options": ["a", "b", "c"], "answer": "B"}
            rows.append(row | {"question": "What is it? " * (1 + clip) + "Say. " * number})
    (folder / "table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "table.jsonl"


def rows_by_id(table, model, planner=None, selection=None, **settings):
    """A new run each time, with no store unless one is named."""
    run = vlmx.evaluate(
        vlmx.Custom(table),
        model,
        table.parent / f"run-{len(list(table.parent.iterdir()))}",
        planner=planner,
        settings=vlmx.Settings(**{"feature_replay": "feature_cache_dir" in settings, "max_tokens": 4} | settings),
        selection=selection,
        options=vlmx.RunOptions(allow_dirty=True),
    )
    return {row["item_id"]: row for row in run.rows()}


def forget_answers(store):
    for path in store.glob("*/answers/*/*"):
        path.unlink()
