"""What must be known of each architecture before it is loaded."""

from dataclasses import dataclass

from vlmx.backends.checkpoint import Checkpoint
from vlmx.core.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    block_px: int
    """Side of the pixels behind one visual token."""
    default_frame_size: int
    max_frame_size: int | None = None
    video_frames_per_step: int = 1


_QWEN_FRAME_SIZES = {"qwen2_5_vl": 560, "qwen3_vl": 512, "qwen3_5": 512}


def family_of(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config()
    model_type, vision = config.get("model_type"), config.get("vision_config", {})
    # A published config may leave out what transformers defaults; the loaded model is checked against this.
    if model_type == "smolvlm":
        size = vision.get("image_size", 224)
        block_px = vision.get("patch_size", 32) * config.get("scale_factor", 2)
        return Family(
            model_type=model_type,
            block_px=block_px,
            default_frame_size=size // block_px * block_px,
            max_frame_size=size,
        )
    if model_type in _QWEN_FRAME_SIZES:
        patch_px = vision.get("patch_size", 14 if model_type == "qwen2_5_vl" else 16)
        block_px = patch_px * vision.get("spatial_merge_size", 2)
        return Family(
            model_type=model_type,
            block_px=block_px,
            default_frame_size=_QWEN_FRAME_SIZES[model_type] // block_px * block_px,
            video_frames_per_step=vision.get("temporal_patch_size", 2),
        )
    raise UsageError(
        f"model.name={checkpoint.source} is a {model_type} model, which the local backend has no adapter for. "
        "Give a Qwen2.5-VL, Qwen3-VL, Qwen3.5 or SmolVLM2 model, or serve this one and use model=vllm."
    )


def frame_size_for(family: Family, asked: int | None) -> int:
    size = asked or family.default_frame_size
    if family.max_frame_size is not None and size > family.max_frame_size:
        raise UsageError(f"frame_size={size} is more than this model takes. Give {family.max_frame_size} or less.")
    if size % family.block_px:
        nearest = max(1, round(size / family.block_px)) * family.block_px
        raise UsageError(
            f"frame_size={size} is not a multiple of this model's {family.block_px} px block. Try frame_size={nearest}."
        )
    return size
