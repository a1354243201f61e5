"""The tiny checkpoints, quantised to 4 bits by mlx-vlm's own `convert`.

python -m tests.support.tiny_mlx FAMILY FOLDER
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file, save_file

from tests.support.tiny_models import build
from vlmx.backends.mlx.loading import mlx_vlm_processors


def published_form(config):
    """mlx-vlm reads configs only as transformers 4 wrote them."""
    text = config["text_config"]
    if config["model_type"] == "gemma3":
        return config | {"text_config": text | {"mm_tokens_per_image": config["mm_tokens_per_image"]}}
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": "default"}}
    config["vision_config"]["model_type"] = config["model_type"]
    return config if config["model_type"] == "qwen3_vl" else config.pop("text_config") | config


def convert(source, folder, dtype="float32"):
    with tempfile.TemporaryDirectory() as scratch, mlx_vlm_processors():
        from mlx_vlm.convert import convert

        config = shutil.copytree(source, Path(scratch, "model")) / "config.json"
        config.write_text(json.dumps(published_form(json.loads(config.read_text()))))
        weights = load_file(path := config.with_name("model.safetensors"))  # Gemma's tower has its old name too
        save_file({name.replace("vision_tower.", "vision_tower.vision_model."): w for name, w in weights.items()}, path)
        convert(str(config.parent), str(folder), quantize=True, q_bits=4, q_group_size=64, dtype=dtype)
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as unquantised:
        convert(build(sys.argv[1], unquantised), sys.argv[2])
