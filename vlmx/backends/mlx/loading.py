"""Loading a checkpoint through mlx-vlm. A process holds one at a time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from vlmx.backends.checkpoint import Checkpoint
from vlmx.backends.load_checks import explained, require_whole_tokenizer
from vlmx.backends.mlx.files import fetched


@dataclass(frozen=True)
class Loaded:
    model: Any
    processor: Any

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    def is_stop(self, token_id: int) -> bool:
        return bool(self.tokenizer.stopping_criteria(token_id))


_held: dict[str, Loaded] = {}
_patched: list[Any] = []


def load(checkpoint: Checkpoint, *, is_taken_apart: bool) -> Loaded:
    if checkpoint.revision not in _held:
        _held.clear()
        gc.collect()
        mx.clear_cache()
        to_check = "its weights, config and tokenizer files are all there, and that mlx-vlm knows the architecture"
        with explained(f"{checkpoint.source} with mlx-vlm", to_check), mlx_vlm_processors():
            loaded = _read(checkpoint)
        checkpoint.watch.require_unchanged(is_loaded=False)
        if is_taken_apart:
            _leave_frames_as_they_are(loaded.processor)
        _held[checkpoint.revision] = loaded
    return _held[checkpoint.revision]


@contextmanager
def mlx_vlm_processors() -> Iterator[None]:
    """Importing a model of mlx-vlm patches `AutoProcessor` for good, which would hand its processors to the other
    backends of this process. Here the patches hold only inside the block."""
    from transformers import AutoProcessor

    own = vars(AutoProcessor)["from_pretrained"]
    AutoProcessor.from_pretrained = _patched.pop() if _patched else own
    try:
        yield
    finally:
        _patched.append(vars(AutoProcessor)["from_pretrained"])
        AutoProcessor.from_pretrained = own


def _read(checkpoint: Checkpoint) -> Loaded:
    import mlx_vlm
    import transformers

    transformers.logging.set_verbosity_error()
    # Unless told not to, its processors run code that comes with a checkpoint.
    loaded = Loaded(*mlx_vlm.load(str(fetched(checkpoint)), lazy=True, trust_remote_code=False))
    template = getattr(loaded.processor, "chat_template", None) or loaded.tokenizer.chat_template
    require_whole_tokenizer(loaded.tokenizer, template, checkpoint.source)
    mx.eval(loaded.model.parameters())
    return loaded


def _leave_frames_as_they_are(processor: Any) -> None:
    """They are already whole blocks, and mlx-vlm's Qwen processors have no switch for resizing."""
    images, videos = processor.image_processor, processor.video_processor
    for pictures in (images, videos):
        pictures.min_pixels, pictures.max_pixels = 1, sys.maxsize
    # For video it does not read processor_config.json, where transformers saves these, and would take 0.5 for both.
    videos.image_mean, videos.image_std = images.image_mean, images.image_std
