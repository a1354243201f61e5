"""Does `preset=lmms_eval` give lmms-eval's frame numbers, token counts and replies? Both run one tiny Qwen3-VL.

cold_process.py says how to install the peer. It runs with its defaults, in bfloat16, and its task only watches the
frames that it reads and the tokens that it generates from. The exit status is 1 if anything differs.
"""

import tempfile
from pathlib import Path
from typing import Any

import av
import transformers
from cold_process import read_lines, run_peer
from workload import footage_questions, parser_for, run_vlmx, tiny_qwen, write_table

import vlmx

VIDEOS = ("bigbuckbunny.mp4", "bikes.mp4", "vtest.avi")
OURS = ("preset=lmms_eval", "model.device=cpu", "model.dtype=bfloat16", "model.batch_size=1", "logger=none")
PEER_HOOKS = """\
import json

import transformers
from qwen_vl_utils import vision_process

MODEL = transformers.Qwen3VLForConditionalGeneration
fetch_video, generate = vision_process.fetch_video, MODEL.generate
seen = vars(vision_process).setdefault("seen", {})  # lmms-eval loads this file once for each hook


def watch_frames(request, **options):
    result = fetch_video(request, **options)
    (frames, metadata), _ = result
    seen.update(frames=metadata["frames_indices"], shape=list(frames.shape[2:]))
    return result


def watch_tokens(model, **inputs):
    ids = inputs["input_ids"]
    seen.update(prompt_tokens=ids.shape[1], visual_tokens=int((ids == model.config.video_token_id).sum()))
    with open("seen.jsonl", "a") as file:
        print(json.dumps(seen), file=file)
    return generate(model, **inputs)


if generate.__name__ != "watch_tokens":
    vision_process.fetch_video, MODEL.generate = watch_frames, watch_tokens


def visual(doc):
    return [doc["video"]]


def text(doc, *_):
    seen["id"] = doc["id"]
    options = [f"{letter}. {option}" for letter, option in zip("ABCDEFGH", doc["options"])]
    return "\\n".join([doc["question"], *options, "Answer with one letter only."])
"""


def writing_letters(model: Path) -> Path:
    """Most of a random model's bytes decode to one replacement character, which would make any two replies equal."""
    network = transformers.AutoModelForImageTextToText.from_pretrained(model)
    vocabulary = transformers.AutoTokenizer.from_pretrained(model).get_vocab()
    others = [number for token, number in vocabulary.items() if not (token.isascii() and token.isalpha())]
    network.lm_head.weight.data[others] = 0
    network.save_pretrained(model)
    return model


def of_peer(python: Path, folder: Path, table: Path, model: Path) -> dict[str, dict[str, Any]]:
    model_args = f"pretrained={model},enable_thinking=False"  # the tiny template would think
    questions, (_, samples) = read_lines(table), run_peer(python, folder, table, PEER_HOOKS, model_args)
    seen = {each["id"]: each for each in read_lines(folder / "seen.jsonl")}
    for sample in samples:
        seen[questions[sample["doc_id"]]["id"]]["reply"] = sample["filtered_resps"].strip()
    return seen


def of_ours(folder: Path, table: Path, model: Path) -> dict[str, dict[str, Any]]:
    run_vlmx(folder, table, f"model.name={model}", *OURS, "output_dir=run")
    found = {}
    for row in vlmx.load_run(folder / "run").rows():
        with av.open(row["video"]) as container:
            fps = container.streams.video[0].average_rate
        found[row["item_id"]] = {
            "frames": [round(time_s * fps) for time_s in row["frame_times_s"]],
            "shape": row["frame_shape"],
            "visual_tokens": row["prediction"]["visual_tokens"],
            "prompt_tokens": row["counts"]["prompt_tokens"],
            "reply": row["prediction"]["text"],
        }
    return found


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--peer-python", type=Path, required=True)
    parser.add_argument("--per-video", type=int, default=2, help="questions, up to 5")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        rows = footage_questions(arguments.footage_dir, VIDEOS, arguments.per_video)
        table, model = write_table(work / "questions.jsonl", rows), writing_letters(tiny_qwen(work / "model"))
        theirs = of_peer(arguments.peer_python, work / "peer", table, model)
        ours = of_ours(work / "ours", table, model)
    differences = 0
    for fact in ("frames", "shape", "visual_tokens", "prompt_tokens", "reply"):
        differing = [name for name in theirs if ours[name][fact] != theirs[name][fact]]
        differences += len(differing)
        print(f"{fact}: equal on {len(theirs) - len(differing)} of {len(theirs)} questions")
        for name in differing:
            print(f"  {name}: lmms-eval {theirs[name][fact]!r}, vlmx {ours[name][fact]!r}")
    print(f"lmms-eval gave {len({each['reply'] for each in theirs.values()})} different replies.")
    raise SystemExit(differences > 0)


if __name__ == "__main__":
    main()
