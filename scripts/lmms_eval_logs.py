"""Have lmms-eval write the logs in tests/runs/lmms_eval again: `python -m scripts.lmms_eval_logs PEER_PYTHON`.

scripts/bench/cold_process.py says how to install the peer. It runs its own tasks, offline, on the made-up tables of
tests/support, which it finds in folders named as the hub's are. One run is of a tiny Qwen3-VL. In the others its dummy
model gives the replies below in turn. A results file loses the tasks' source code, and this machine's paths.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import pyarrow.parquet
import yaml

from tests.support import miniatures
from tests.support.lmms_tables import CHARADES
from tests.support.tiny_models import build
from vlmx.benchmarks import mvbench, mvp

LOGS = Path(__file__).resolve().parents[1] / "tests/runs/lmms_eval"
CHOICES = ["B", "C.", "Answer: A", "I cannot tell.", "(B)", "<think>A or B?</think>C", "The best answer is C", ""]
CHOICES += ["[LMMS_EVAL_REQUEST_FAILED after 5 retries] timed out"]
TIMES = ["The event happens in the 1.0 - 3.0 seconds.", "From 0:01 to 0:02.", "I cannot tell.", "0.5 to 2.5"]
PAIRS = ["Answer: A", "Answer: B", "Answer: A", "Answer: A", "It is a plausible one.", "B"]
DRIVER = f"""\
from itertools import cycle
from lmms_eval.__main__ import cli_evaluate
from lmms_eval.models.simple.dummy import Dummy

by_words = {{"start time": cycle({TIMES!r}), "A/B": cycle({PAIRS!r}), "": cycle({CHOICES!r})}}
Dummy.generate_until = lambda _, asked: [
    next(next(replies for words, replies in by_words.items() if words in each.args[0])) for each in asked
]
cli_evaluate()
"""
QUIZ = [
    {"prompt": f"Which is {colour}?\n(A) a cherry\n(B) a lime\n(C) a plum\nGive the letter.", "letter": letter}
    for colour, letter in (("green", "B"), ("red", "A"), ("ripe", "A"), ("blue", "C"))
]
TASKS = "videomme,videomme_w_subtitle,mvbench,tomato,temporal_grounding_charades,mvp_mini,extremewhenbench,quiz"
SCRIPTED = ("--model", "dummy", "--model_args", "pretrained=made-up/Scripted-7B,max_num_frames=8", "--tasks", TASKS)
TINY = ("--model", "qwen3_vl", "--tasks", "videomme", "--limit", "3", "--gen_kwargs", "max_new_tokens=4")
TINY += ("--model_args", "pretrained=tiny-qwen,device=cpu,device_map=cpu,enable_thinking=False,max_num_frames=4")


def dataset(files: Mapping[str, bytes], split: str, tables: Mapping[str, str]) -> dict[str, bytes]:
    configs = [{"config_name": name, "data_files": [{"split": split, "path": path}]} for name, path in tables.items()]
    return {**files, "README.md": f"---\n{yaml.safe_dump({'configs': configs})}---\n".encode()}


def one_table(rows: list[dict[str, object]]) -> dict[str, bytes]:
    return dataset({"test.parquet": miniatures.parquet(rows)}, "test", {"default": "test.parquet"})


def tomato_rows() -> list[dict[str, object]]:
    """lmms-eval's copy joins the six splits, and adds three columns."""
    rows = [
        row | {"reason_type": Path(name).name.partition("-")[0], "video_path": f"{row['key']}.mp4"}
        for name, data in miniatures.tomato_tables().items()
        for row in pyarrow.parquet.read_table(io.BytesIO(data)).to_pylist()
    ]
    return [row | {"id": number} for number, row in enumerate(rows)]


def lay_out(work: Path) -> None:
    quiz = {"task": "quiz", "dataset_path": "made-up/quiz", "test_split": "test", "output_type": "generate_until"}
    quiz |= {"doc_to_text": "prompt", "doc_to_target": "letter", "doc_to_visual": "letter"}
    metrics = [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]
    videos = [*miniatures.VIDEOMME_FILES, "-lv.mp4"]
    folders = {
        "lmms-eval/Video-MME": dataset(miniatures.videomme_tables(), "test", {"default": "videomme/test-*"}),
        "OpenGVLab/MVBench": dataset(
            miniatures.mvbench_tables(), "train", {t: f"json/{t}.json" for t in mvbench.TASKS}
        ),
        "lmms-eval/TOMATO": one_table(tomato_rows()),
        "lmms-eval/charades_sta": one_table(CHARADES),
        "facebook/minimal_video_pairs": dataset(
            miniatures.mvp_tables(), "mini", {s: f"{s}/mini-*" for s in mvp.SUBSETS}
        ),
        "min1321/extreme-when-bench": dataset(miniatures.extremewhen_tables(), "test", {"default": "data/test-*"}),
        "made-up/quiz": one_table(QUIZ),
        "tasks": {"quiz.yaml": yaml.safe_dump(quiz | {"metric_list": metrics}).encode()},
        "home/videomme/data": {name: miniatures.video(0, Path(name).suffix.lower()) for name in videos},
        "home/lvbench": {"lv.mp4": b""},
        "home/mlvu": {"movie101_20.mp4": b"", "needle_3.mp4": b""},
        "home": {f"{name}/.keep": b"" for name in ("mvbench_video", "TOMATO", "charades_sta")},
    }
    for folder, files in folders.items():
        miniatures.write_files(work / folder, files)
    build("qwen3_vl", work / "tiny-qwen", 0)


def trimmed(results_file: Path) -> str:
    results = json.loads(results_file.read_text())
    results["configs"] = {
        task: {key: config[key] for key in ("task", "output_type", "generation_kwargs")}
        for task, config in results["configs"].items()
    }
    del results["config"]["resolved_cli_args"]
    kept = (
        "results",
        "configs",
        "n-samples",
        "config",
        "lmms_eval_version",
        "date",
        "model_name",
        "system_instruction",
    )
    return json.dumps({key: results[key] for key in kept}) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", type=Path)
    python = parser.parse_args().peer_python.absolute()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        lay_out(work)
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
        environment = {**os.environ, **offline, "HF_HOME": str(work / "home"), "HF_TOKEN": "none", "PYTHONPATH": ""}
        for run in (SCRIPTED, TINY):
            command = [python, "-c", DRIVER, *run, "--include_path", "tasks", "--log_samples", "--output_path", "logs"]
            subprocess.run([*command, "--verbosity", "DEBUG"], cwd=work, env=environment, check=True)  # or it exits 0
        shutil.rmtree(LOGS, ignore_errors=True)
        shutil.copytree(work / "logs", LOGS, ignore=shutil.ignore_patterns("submissions"))
    for results_file in LOGS.rglob("*_results.json"):
        results_file.write_text(trimmed(results_file))


if __name__ == "__main__":
    main()
