"""What the benchmarks share: the questions on real footage, and timing a whole process."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
REPOSITORY = Path(__file__).resolve().parents[2]


class Cost(NamedTuple):
    seconds: float
    peak_memory: int
    """Of the largest process, in the system's unit."""
    output: str
    cpu_seconds: float


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("footage_dir", type=Path, help="the real footage that docs/performance.md lists")
    return parser


def footage_questions(footage_dir: Path, videos: Sequence[str] = (), per_video: int = 5) -> list[dict[str, Any]]:
    """The model-labelled questions in questions.jsonl, with absolute paths."""
    rows = map(json.loads, Path(__file__).with_name("questions.jsonl").read_text().splitlines())
    return [
        row | {"video": str(footage_dir.absolute() / row["video"])}
        for row in rows
        if (not videos or row["video"] in videos) and int(row["id"].rpartition("-")[2]) <= per_video
    ]


def write_table(path: Path, rows: Iterable[Mapping[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tiny_qwen(folder: Path) -> Path:
    build = [sys.executable, "-m", "tests.support.tiny_models", "qwen3_vl", str(folder.absolute())]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    return folder


def run_vlmx(folder: Path, table: Path, *overrides: str) -> Cost:
    """Run from `folder`, which holds the store and the MLflow database, so a new folder means a cold start."""
    benchmark = ["benchmark=custom", f"benchmark.path={table}", "allow_dirty=true"]
    return run_timed([sys.executable, "-m", "vlmx", *benchmark, *overrides], folder)


def run_timed(command: Sequence[str], folder: Path, environment: Mapping[str, str] | None = None) -> Cost:
    folder.mkdir(parents=True, exist_ok=True)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("VLMX_", "MLFLOW_"))}
    with (folder / "output.txt").open("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env={**inherited, **(environment or {})}, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        output.seek(0)
        printed = output.read()
    if status:
        raise SystemExit(f"{' '.join(command)} failed:\n{printed[-3000:]}")
    return Cost(seconds, usage.ru_maxrss, printed, usage.ru_utime + usage.ru_stime)


def stage_seconds(runs: Iterable[Any]) -> dict[str, float]:
    """Both arms' time by stage, summed over `vlmx.Run`s."""
    metrics = [run.metrics for run in runs]
    stages = ("decode", "plan", "vision", "prefill", "generate")
    return {s: sum(m.get(f"{arm}time_s/{s}", 0) for m in metrics for arm in ("", "dense_")) for s in stages}


def describe_stages(stages: Mapping[str, float], total_s: float) -> str:
    parts = {**stages, "imports, loading and logging": total_s - sum(stages.values())}
    return ", ".join(f"{name} {seconds:.1f} s" for name, seconds in parts.items())
