"""No row is lost, doubled or changed: sweeps killed at random moments, and parallel shards on a new MLflow store.

Both run the command line on a tiny model, and are compared with an unbroken sweep. Each process is forked with the
libraries imported, so that the kills fall in vlmx's own work: a quarter while it starts, and the others at a random
time after a random row.
"""

import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from workload import footage_questions, parser_for, tiny_qwen, write_table

CELLS = ("-m", "planner.refresh_interval=0,2")


def run_command(folder: Path, arguments: tuple[str, ...]) -> None:
    from vlmx.cli.main import main

    os.chdir(folder)
    with Path(f"output-{os.getpid()}.txt").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv[1:] = arguments
    try:
        main()
    finally:
        Path("modules.json").write_text(json.dumps(list(sys.modules)))


def start(folder: Path, *arguments: str) -> BaseProcess:
    folder.mkdir(parents=True, exist_ok=True)
    process = multiprocessing.get_context("fork").Process(target=run_command, args=(folder, arguments))
    process.start()
    return process


def finish(process: BaseProcess, folder: Path) -> None:
    process.join()
    if process.exitcode:
        raise SystemExit((folder / f"output-{process.pid}.txt").read_text())


def lines_of(sweep: Path) -> dict[str, list[bytes]]:
    """A line with no end was torn by the kill, and was never a row."""
    return {path.parent.name: path.read_bytes().split(b"\n")[:-1] for path in sweep.glob("*/results.jsonl")}


def count_rows(sweep: Path) -> int:
    return sum(map(len, lines_of(sweep).values()))


def wait_for_rows(process: BaseProcess, sweep: Path, count: int) -> None:
    while process.is_alive() and count_rows(sweep) < count:
        time.sleep(0.02)


def readings(lines: list[bytes]) -> list[tuple[Any, ...]]:
    rows = sorted(map(json.loads, lines), key=lambda row: row["item_id"])
    return [(row["item_id"], row["plan"], row["prediction"]["text"], row["dense"]["text"]) for row in rows]


def require_same(sweep: Path, unbroken: Path) -> None:
    ours, theirs = ({cell: readings(lines) for cell, lines in lines_of(each).items()} for each in (sweep, unbroken))
    if ours != theirs:
        raise SystemExit(f"{sweep.name} differs from the unbroken sweep.")


def statuses(folder: Path) -> Counter[str]:
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/outputs/mlflow.db")
    return Counter(run.info.status for run in client.search_runs([client.get_experiment_by_name("vlmx").experiment_id]))


def kill_sweeps(work: Path, common: list[str], unbroken: Path, kills: int) -> None:
    rng, moments, sweeps = random.Random(0), Counter[str](), 0
    whole = count_rows(unbroken)
    while moments.total() < kills:
        sweep, kept, sweeps = work / f"sweep-{sweeps}", dict[str, list[bytes]](), sweeps + 1
        while True:
            process = start(work, *common, *CELLS, f"output_dir={sweep}", f"feature_cache_dir={sweep}-store")
            if moments.total() % 4:
                wait_for_rows(process, sweep, min(count_rows(sweep) + rng.randint(1, 4), whole))
            # Once its rows are all there, a sweep is let end, or the other kills would find nothing to harm.
            is_spared = moments.total() == kills or sum(map(len, kept.values())) == whole
            process.join(None if is_spared else rng.uniform(0, 0.2 if moments.total() % 4 else 2))
            if has_ended := process.exitcode is not None:
                finish(process, work)
            process.kill()
            process.join()
            before, kept = kept, lines_of(sweep)
            if any(set(lines) - set(kept.get(cell, ())) for cell, lines in before.items()):
                raise SystemExit(f"{sweep.name} lost or changed a row.")
            if has_ended:
                break
            rows = count_rows(sweep)
            moments["before any row" if not rows else "part-way" if rows < whole else "after the last row"] += 1
        require_same(sweep, unbroken)
        print(f"Sweep {sweeps} is whole, after {dict(moments)}", file=sys.stderr)
    print(f"{kills} kills over {sweeps} sweeps of {whole} rows {dict(moments)}: none lost, doubled or changed")
    print(f"MLflow has {dict(statuses(work))}, of {3 * sweeps} runs expected")


def run_shards(work: Path, common: list[str], unbroken: Path, count: int) -> None:
    cell = "planner.refresh_interval=2"
    shards = [[cell, f"shard.index={index}", f"shard.count={count}", f"output_dir=s{index}"] for index in range(count)]
    for process in [start(work, *common, *shard) for shard in shards]:
        finish(process, work)
    ours = [line for index in range(count) for line in lines_of(work).get(f"s{index}", ())]
    if readings(ours) != readings(lines_of(unbroken)[cell.replace("=", "-")]):
        raise SystemExit("The shards differ from the unbroken run.")
    print(f"{count} shards at once: {len(ours)} rows, none lost, doubled or changed. MLflow has {dict(statuses(work))}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--shards", type=int, default=16)
    arguments = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with tempfile.TemporaryDirectory() as temporary:
        work, questions = Path(temporary), footage_questions(arguments.footage_dir, ["carphone_pristine.mp4"], 2)
        clips = [
            {"clip_start_s": number / 8, "clip_end_s": number / 8 + 1} for number in range(max(arguments.shards, 16))
        ]
        rows = [row | clip | {"id": f"{row['id']}-{number}"} for number, clip in enumerate(clips) for row in questions]
        common = ["benchmark=custom", f"benchmark.path={write_table(work / 'questions.jsonl', rows)}", "max_tokens=2"]
        common += [f"model.name={tiny_qwen(work / 'model')}", "frame_size=64", "frame_count=4", "allow_dirty=true"]
        finish(start(work, *common, *CELLS, "output_dir=unbroken"), work)
        for module in json.loads((work / "modules.json").read_text()):
            with suppress(ImportError):
                import_module(module)
        if arguments.shards:
            run_shards(work / "shards", common, work / "unbroken", arguments.shards)
        if arguments.kills:
            kill_sweeps(work / "kills", common, work / "unbroken", arguments.kills)


if __name__ == "__main__":
    main()
