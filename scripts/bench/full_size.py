"""Checkpoints at the published sizes with random weights, and clips to run them on. They show speed, never accuracy."""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from workload import REPOSITORY, write_table

QWEN_7B_TEXT = {
    **{"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064},
    **{"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 128000},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
QWEN_7B_VISION = {
    **{"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584},
    **{"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]},
}


def qwen(folder: Path, *, is_small: bool) -> Path:
    """Qwen2.5-VL-7B, with a tokenizer that takes one token a byte. `is_small` keeps the tests' size."""
    if not (folder / "config.json").exists():
        sys.path.insert(0, str(REPOSITORY))
        from tests.support.tiny_models import build_qwen

        config, processor = build_qwen("qwen2_5_vl")
        if not is_small:
            saved = config.to_dict()
            saved["text_config"].pop("layer_types", None)
            saved["text_config"].update(QWEN_7B_TEXT, initializer_range=0.02)
            saved["vision_config"].update(QWEN_7B_VISION, initializer_range=0.02)
            config = type(config).from_dict(saved)
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        processor.save_pretrained(folder)
        model.save_pretrained(folder)
        del model
        torch.cuda.empty_cache()  # the trials run in other processes
    return folder


def clip_retriever(folder: Path, *, is_small: bool) -> Path:
    """CLIP ViT-L/14-336."""
    import open_clip
    from safetensors.torch import save_file

    if not (folder / "open_clip_config.json").exists():
        config = open_clip.get_model_config("ViT-L-14-336")
        if is_small:
            config["vision_cfg"] |= {"layers": 1, "width": 64, "patch_size": 56}
            config["text_cfg"] |= {"layers": 1, "width": 64, "heads": 2}
        folder.mkdir(parents=True, exist_ok=True)
        save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return folder


def table(source: Path, folder: Path, clips: int, questions: int) -> Path:
    """Copies of an MP4 file that differ in their bytes, so that none is found in the store under another's name."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for clip in range(clips):
        video = Path(shutil.copy(source, folder.absolute() / f"{clip}.mp4"))
        with video.open("ab") as file:
            file.write((8 + len(mark := str(video).encode())).to_bytes(4, "big") + b"free" + mark)
        asked = {"video": str(video), "options": ["a", "b", "c"], "answer": "B"}
        rows += [asked | {"id": f"{clip}-{n}", "question": f"What is {n}?"} for n in range(questions)]
    return write_table(folder / "table.jsonl", rows)
