"""Whole runs at Qwen2.5-VL-7B's and CLIP ViT-L/14-336's sizes, each beside its peer. The weights are random.

Runs start from an empty store, with decoding included and loading left out. WORK takes about 20 GB.
--earlier is an unpacked copy of another version, as from `git archive COMMIT | tar -x -C FOLDER`.
--small rehearses on a CPU with tiny models, and its figures say nothing of a GPU.
"""

import json
import sys
from pathlib import Path
from typing import Any

import full_size
from footage import bench_video
from workload import parser_for, run_timed, write_table

PARTS = ("one", "twelve", "sparse", "index", "memory")


class Bench:
    def __init__(self, footage_dir: Path, work: Path, earlier: Path | None, *, is_small: bool) -> None:
        self._footage_dir, self._work, self._earlier, self._is_small = footage_dir, work.absolute(), earlier, is_small
        self._model = str(full_size.qwen(self._work / f"qwen-{'small' if is_small else '7b'}", is_small=is_small))
        self._size, self._clips = (112, 4) if is_small else (560, 32)

    def one(self) -> None:
        table, settings = self._table(self._clips, 1), self._settings(max_tokens=2)
        ours = self._run(table, settings)["seconds"]
        print(f"One question a clip: {1000 * ours / self._clips:.0f} ms")
        for batch_size in (1, 8):
            peer = self._trial(model=self._model, table=table, settings=settings, batch_size=batch_size)["seconds"]
            print(f"  {peer / ours:.2f}x `generate` with frames given, in batches of {batch_size}")

    def twelve(self) -> None:
        clips = self._clips // 4
        table, settings = self._table(clips, 12), self._settings(max_tokens=24)
        ours = self._run(table, settings)
        print(
            f"12 questions a clip: {ours['seconds'] / clips:.2f} s, {ours['metrics']['completion_tokens']:.0f} tokens"
        )
        if self._earlier:
            print(
                f"  {self._run(table, settings, self._earlier)['seconds'] / ours['seconds']:.2f}x the earlier version"
            )

    def sparse(self) -> None:
        metrics = self._run(self._table(self._clips, 1), self._settings(max_tokens=2, cache_mode="sparse"))["metrics"]
        print(
            f"Sparse tower at 20% fresh: {metrics['tower_speedup']:.2f}x; in all {metrics['end_to_end_speedup']:.2f}x"
        )

    def index(self) -> None:
        model = full_size.clip_retriever(self._work / f"clip-{self._is_small}", is_small=self._is_small)
        tables = []
        for seconds in (60 if self._is_small else 600, 10):
            row = {"video": str(bench_video(self._footage_dir, self._work, seconds)), "question": "a bike"}
            tables.append(str(write_table(self._work / f"index-{seconds}.jsonl", [row | {"start_s": 1, "end_s": 2}])))
        for version in {None, self._earlier}:
            found = self._trial(
                version, model=str(model), table=tables[0], warm_up=tables[1], settings={}, is_retriever=True
            )
            rate = found["metrics"]["frames_indexed"] / found["seconds"]
            print(f"Indexing 720p at 1 fps{', the earlier version' if version else ''}: {rate:.0f} frames a second")

    def memory(self) -> None:
        few, many = (self._run(self._table(n * self._clips, 1), self._settings(max_tokens=2)) for n in (1, 10))
        peaks = [
            f"{many[f'{at}_peak'] / few[f'{at}_peak']:.2f}x on the {at}"
            for at in ("host", "device")
            if few[f"{at}_peak"]
        ]
        print(f"Peak memory at ten times the clips: {', '.join(peaks)}")

    def _settings(self, **settings: Any) -> dict[str, Any]:
        return {"frame_size": self._size, "cache_mode": "dense"} | settings

    def _table(self, clips: int, questions: int, name: str = "clips") -> str:
        source = bench_video(self._footage_dir, self._work, 15)
        return str(full_size.table(source, self._work / name, clips, questions))

    def _run(self, table: str, settings: dict[str, Any], version: Path | None = None) -> dict[str, Any]:
        warm_up = self._table(self._clips // 4, 1, "warm-up")
        return self._trial(version, model=self._model, table=table, warm_up=warm_up, settings=settings)

    def _trial(self, version: Path | None = None, **arguments: Any) -> dict[str, Any]:
        command = [sys.executable, str(Path(__file__).absolute().with_name("gpu_trial.py")), json.dumps(arguments)]
        environment = {"PYTHONPATH": str(version.absolute())} if version else {}
        found = json.loads(run_timed(command, self._work / "trial", environment).output.splitlines()[-1])
        if version and not Path(found["source"]).is_relative_to(version.absolute()):
            raise SystemExit(f"{version} holds no vlmx. Give the root of an unpacked copy.")
        return found


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--earlier", type=Path)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    bench = Bench(arguments.footage_dir, arguments.work, arguments.earlier, is_small=arguments.small)
    for part in arguments.parts:
        getattr(bench, part)()


if __name__ == "__main__":
    main()
