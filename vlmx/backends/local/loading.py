"""Loading weights, once for all the jobs that a process runs."""

import logging
from typing import Any

import torch
import transformers

from vlmx.backends.checkpoint import Checkpoint
from vlmx.backends.device import release_memory
from vlmx.backends.local.families.binding import Binding
from vlmx.backends.local.families.qwen import Qwen2Binding, Qwen3Binding, Qwen25Binding, Qwen35Binding
from vlmx.backends.local.families.smolvlm import SmolVLMBinding
from vlmx.backends.local.model import InputFormat, Placement
from vlmx.core.errors import UsageError

logger = logging.getLogger(__name__)

_ADAPTERS: dict[str, type[Binding]] = {
    "smolvlm": SmolVLMBinding,
    "qwen2_vl": Qwen2Binding,
    "qwen2_5_vl": Qwen25Binding,
    "qwen3_vl": Qwen3Binding,
    "qwen3_5": Qwen35Binding,
}
_loaded: dict[tuple[Checkpoint, str, str], tuple[Any, Any, dict[InputFormat, Binding]]] = {}


def load_binding(placement: Placement) -> Binding:
    key = (placement.checkpoint, placement.device, placement.dtype)
    if key not in _loaded:
        _loaded.clear()  # before loading, so that a sweep over models never holds two
        release_memory(placement.device)
        try:
            loaded = _load(*key)
        finally:
            placement.checkpoint.watch.require_unchanged(is_loaded=False)
        _loaded[key] = (*loaded, {})
    model, processor, bindings = _loaded[key]
    if placement.format not in bindings:
        bindings[placement.format] = _ADAPTERS[model.config.model_type](model, processor, placement.format)
    return bindings[placement.format]


def _load(checkpoint: Checkpoint, device: str, dtype: str) -> tuple[Any, Any]:
    logger.info("Loading %s on %s in %s", checkpoint.source, device, dtype)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        processor = transformers.AutoProcessor.from_pretrained(checkpoint.source, revision=checkpoint.hub_revision)
        model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            checkpoint.source, revision=checkpoint.hub_revision, dtype=getattr(torch, dtype), output_loading_info=True
        )
        model.to(device).eval().requires_grad_(False)
    except Exception as error:  # the loaders raise many classes, none of them their own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UsageError(
            f"Cannot load {checkpoint.source} on {device} in {dtype}: {cause.rstrip('.')}. "
            "Check that its files are whole and that it fits in memory."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"{checkpoint.source} lacks {len(missing)} of the model's weights, such as {missing[0]}, "
            "which would be left random. Download or save it again."
        )
    return model, processor
