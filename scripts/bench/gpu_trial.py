"""One timed trial of gpu.py, in a process of its own: gpu_trial.py JSON. It prints what it measured as JSON.

It uses only public names, so that an earlier release can be put on PYTHONPATH and timed the same way.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import transformers
from PIL import ImageOps

import vlmx
from vlmx.backends.retriever.clip import ClipRetriever


class FifthFresh(vlmx.Planner):
    """A fifth of all the clip's blocks, the first frame included, as one patch that stays in place."""

    def plan(self, footage: vlmx.Footage) -> np.ndarray:
        side = footage.load().shape[2] // footage.block_px
        fresh = np.zeros((footage.step_count, side * side), dtype=bool)
        fresh[0] = True
        fresh[:, : round((0.2 * fresh.size - side * side) / (footage.step_count - 1))] = True
        return fresh.reshape(-1, side, side)


def whole_run(
    model: str, table: str, warm_up: str, settings: dict[str, Any], is_retriever: bool = False
) -> dict[str, Any]:
    """From an empty store, with decoding. A first run, on other clips, loads the weights and warms the kernels."""
    for path in (warm_up, table):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            run = vlmx.evaluate(
                vlmx.Custom(Path(path)),
                ClipRetriever(name=model, skip_duplicates=False) if is_retriever else vlmx.LocalModel(model),
                Path(folder, "run"),
                planner=FifthFresh() if settings.get("cache_mode") == "sparse" else None,
                settings=vlmx.Settings(feature_cache_dir=Path(folder, "store"), **settings),
                options=vlmx.RunOptions(allow_dirty=True),
            )
            seconds = time.perf_counter() - start
            if run.summary["n_errors"]:
                raise SystemExit(next(row["error"] for row in run.rows() if row["error"]))
    return {"seconds": seconds, "metrics": dict(run.metrics), "source": vlmx.__file__}


def stock_generate(model: str, table: str, settings: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """transformers' processor and `generate`, given frames that are already decoded and sized."""
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(model)
    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).to(device)
    rows = [json.loads(line) for line in Path(table).read_text().splitlines()]
    with av.open(rows[0]["video"]) as video:
        wanted = set(np.linspace(0, video.streams.video[0].frames - 1, 8).astype(int))
        frames = [frame.to_image() for number, frame in enumerate(video.decode(video=0)) if number in wanted]
    frames = [ImageOps.pad(frame, (settings["frame_size"],) * 2) for frame in frames]

    def answer(batch: list[dict[str, Any]]) -> None:
        words = (f"{row['question']}\nA. a\nB. b\nC. c\nAnswer with one letter only." for row in batch)
        chats = [[{"role": "user", "content": [*[{"type": "image"}] * 8, {"type": "text", "text": w}]}] for w in words]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        inputs = processor(text=texts, images=[frames] * len(batch), do_resize=False, return_tensors="pt").to(device)
        network.generate(**inputs, max_new_tokens=settings["max_tokens"], do_sample=False).tolist()

    answer(rows[:batch_size])
    start = time.perf_counter()
    for first in range(0, len(rows), batch_size):
        answer(rows[first : first + batch_size])
    return {"seconds": time.perf_counter() - start}


def main() -> None:
    arguments = json.loads(sys.argv[1])
    found = (stock_generate if "batch_size" in arguments else whole_run)(**arguments)
    device_peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    print(
        json.dumps(
            found | {"host_peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, "device_peak": device_peak}
        )
    )


if __name__ == "__main__":
    main()
