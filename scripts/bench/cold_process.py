"""A whole cold process beside lmms-eval: four 10-minute videos, three questions each, 32 frames, a tiny Qwen3-VL.

    uv venv PEER && uv pip install --compile-bytecode --python PEER/bin/python \
        lmms-eval==0.7.3 'filelock<3.25' qwen-vl-utils decord

Both take the frames as video, in bfloat16, at about 65,536 pixels, and write 16 tokens. Their replies cannot be
compared: lmms-eval keeps the picture's shape where vlmx letterboxes, and the model's text is noise.
"""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from footage import bench_video
from workload import describe_stages, parser_for, run_timed, run_vlmx, stage_seconds, tiny_qwen, write_table

import vlmx

QUESTIONS = ("What is shown first?", "What is shown last?", "What moves?")
OURS = ("model.input=video", "model.device=cpu", "model.dtype=bfloat16", "cache_mode=dense")
PROTOCOL = ("frame_count=32", "frame_size=256", "max_tokens=16")
PEER_ENVIRONMENT = {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
PEER_TASK = """\
task: bench
dataset_path: json
dataset_kwargs: {{data_files: {{test: {table}}}}}
test_split: test
output_type: generate_until
doc_to_visual: !function hooks.visual
doc_to_text: !function hooks.text
doc_to_target: answer
generation_kwargs: {{max_new_tokens: 16, temperature: 0, do_sample: false}}
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""
PEER_HOOKS = """\
def visual(doc):
    return [doc["video"]]


def text(doc, *_):
    return doc["question"] + "\\nA. a person\\nB. an animal\\nAnswer with one letter only."
"""


def run_peer(python: Path, folder: Path, table: Path, hooks: str, model_args: str) -> tuple[float, list[Any]]:
    """Its seconds, and its record of each question."""
    (folder / "task").mkdir(parents=True)
    (folder / "task/bench.yaml").write_text(PEER_TASK.format(table=table))
    (folder / "task/hooks.py").write_text(hooks)
    command = [str(python.absolute()), "-m", "lmms_eval", "--model", "qwen3_vl", "--tasks", "bench"]
    command += ["--model_args", f"device=cpu,device_map=cpu,{model_args}", "--include_path", "task"]
    command += ["--batch_size", "1", "--log_samples", "--output_path", "results"]
    cost = run_timed(command, folder, PEER_ENVIRONMENT | {"HF_DATASETS_CACHE": str(folder / "datasets")})
    samples = [sample for path in folder.rglob("*samples*.jsonl") for sample in read_lines(path)]
    if len(samples) != len(read_lines(table)):
        raise SystemExit(f"lmms-eval answered {len(samples)} questions:\n{cost.output[-3000:]}")
    return cost.seconds, samples


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("work_dir", type=Path, help="keeps the long videos")
    parser.add_argument("--peer-python", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    videos = [bench_video(arguments.footage_dir, arguments.work_dir.absolute(), 600, variant) for variant in range(4)]
    rows = [
        {"video": str(video), "question": question, "options": ["a person", "an animal"], "answer": "A"}
        for video in videos
        for question in QUESTIONS
    ]
    ratios = []
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        table, model = write_table(work / "questions.jsonl", rows), tiny_qwen(work / "model")
        for number in range(arguments.repeats):
            model_args = f"pretrained={model},max_num_frames=32,max_pixels=65536,min_pixels=4096"
            peer_s, _ = run_peer(arguments.peer_python, work / f"peer{number}", table, PEER_HOOKS, model_args)
            ours = run_vlmx(work / f"ours{number}", table, f"model.name={model}", *OURS, *PROTOCOL, "output_dir=run")
            run = vlmx.load_run(work / f"ours{number}/run")
            if [len(row["frame_times_s"]) for row in run.rows()] != [32] * len(rows):
                raise SystemExit("vlmx did not answer every question from 32 frames.")
            ratios.append(peer_s / ours.seconds)
            stages = describe_stages(stage_seconds([run]), ours.seconds)
            print(f"lmms-eval {peer_s:.0f} s, vlmx {ours.seconds:.1f} s ({stages})", flush=True)
    print(f"Whole process, cold: {statistics.median(ratios):.1f}x")


if __name__ == "__main__":
    main()
