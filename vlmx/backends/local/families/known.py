"""What must be known of each architecture before it is loaded."""

import json
from dataclasses import dataclass
from typing import Any

from vlmx.backends.checkpoint import Checkpoint
from vlmx.core.errors import UsageError
from vlmx.video.native import NativeRule


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    block_px: int
    """Side of the pixels behind one visual token."""
    default_frame_size: int
    trained_frame_size: int | None = None
    """For a tower of one size, which takes no larger frame."""
    video_frames_per_step: int = 1
    context_tokens: int | None


# The patch and the default frame, in pixels.
_QWENS = {"qwen2_vl": (14, 560), "qwen2_5_vl": (14, 560), "qwen3_vl": (16, 512), "qwen3_5": (16, 512)}


def family_of(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config()
    model_type, vision = config.get("model_type"), config.get("vision_config", {})
    context_tokens = (config | config.get("text_config", {})).get("max_position_embeddings")
    # A published config may leave out what transformers defaults; the loaded model is checked against this.
    if model_type == "smolvlm":
        size = vision.get("image_size", 224)
        block_px = vision.get("patch_size", 32) * config.get("scale_factor", 2)
        return Family(
            model_type=model_type,
            block_px=block_px,
            default_frame_size=size // block_px * block_px,
            trained_frame_size=size,
            context_tokens=context_tokens,
        )
    if model_type in _QWENS:
        patch_px, size = _QWENS[model_type]
        block_px = vision.get("patch_size", patch_px) * vision.get("spatial_merge_size", 2)
        return Family(
            model_type=model_type,
            block_px=block_px,
            default_frame_size=size // block_px * block_px,
            video_frames_per_step=vision.get("temporal_patch_size", 2),
            context_tokens=context_tokens,
        )
    raise UsageError(
        f"model.name={checkpoint.source} is a {model_type} model, which the local backend cannot take apart. "
        "Give a Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5 or SmolVLM2 model, or use model=hf."
        " A served one takes model=vllm."
    )


def native_rule(family: Family, checkpoint: Checkpoint, *, as_video: bool) -> NativeRule:
    """How the checkpoint's processor sizes frames, from its files, so that a warm run need not load it."""
    if family.trained_frame_size is not None:
        return NativeRule(block_px=family.block_px, square_px=family.default_frame_size)
    saved = _processor_config(checkpoint, as_video)
    size = saved.get("size") or {}
    least = saved.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels")
    most = saved.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels")
    if not (least and most):
        raise UsageError(
            f"fit=native needs the pixel bounds of {checkpoint.source}'s processor, and its files give none. "
            "Save the processor beside the weights, or use fit=letterbox."
        )
    block_px, frames_per_step = family.block_px, family.video_frames_per_step if as_video else 1
    if as_video and family.model_type in ("qwen3_vl", "qwen3_5"):  # their bounds are for the whole video
        return NativeRule(block_px=block_px, frames_per_step=frames_per_step, min_total_pixels=least, total_pixels=most)
    return NativeRule(block_px=block_px, frames_per_step=frames_per_step, min_pixels=least, max_pixels=most)


def _processor_config(checkpoint: Checkpoint, as_video: bool) -> dict[str, Any]:
    """In the order in which transformers looks."""

    def read(filename: str) -> Any:
        return json.loads(checkpoint.read(filename) or "{}")

    own = read("processor_config.json").get("video_processor" if as_video else "image_processor")
    return dict(own or (as_video and read("video_preprocessor_config.json")) or read("preprocessor_config.json"))


def frame_size_for(family: Family, asked: int | None) -> int:
    size = asked or family.default_frame_size
    if family.trained_frame_size is not None and size > family.trained_frame_size:
        raise UsageError(f"frame_size={size} is more than this model takes. Give {family.trained_frame_size} or less.")
    if size % family.block_px:
        nearest = max(1, round(size / family.block_px)) * family.block_px
        raise UsageError(
            f"frame_size={size} is not a multiple of this model's {family.block_px} px block. Try frame_size={nearest}."
        )
    return size
