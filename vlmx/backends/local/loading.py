"""Loading weights, once for all the jobs that a process runs, and putting adapters on and off them."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from vlmx.backends.checkpoint import Checkpoint
from vlmx.backends.device import release_memory
from vlmx.backends.libraries import require_library
from vlmx.backends.load_checks import explained, require_all_weights, require_whole_tokenizer
from vlmx.backends.local import memory
from vlmx.backends.local.families.binding import StockBinding
from vlmx.backends.local.families.generic import GenericBinding
from vlmx.backends.local.families.qwen import Qwen2Binding, Qwen3Binding, Qwen25Binding, Qwen35Binding
from vlmx.backends.local.families.smolvlm import SmolVLMBinding
from vlmx.backends.local.files import Adapter
from vlmx.backends.local.given import GivenModel
from vlmx.backends.local.model import InputFormat, Placement
from vlmx.core.errors import UsageError

logger = logging.getLogger(__name__)

_BINDINGS: dict[str, type[StockBinding]] = {
    "smolvlm": SmolVLMBinding,
    "qwen2_vl": Qwen2Binding,
    "qwen2_5_vl": Qwen25Binding,
    "qwen3_vl": Qwen3Binding,
    "qwen3_5": Qwen35Binding,
}


@dataclass
class _Resident:
    model: Any
    processor: Any
    adapter: Adapter | None = None
    bindings: dict[InputFormat, StockBinding] = field(default_factory=dict)
    own_modules: list[tuple[Any, str, Any]] = field(default_factory=list)
    """Each module's parent, its name there, and itself, from before an adapter wrapped it."""


_loaded: dict[tuple[Any, ...], _Resident] = {}


def load_binding(placement: Placement) -> Any:
    files = placement.files
    rewritten_by = files.adapter if files.adapter and not files.adapter.is_removable else None
    key = (files.base, placement.device, placement.dtype, placement.quantization, placement.device_map, rewritten_by)
    if key not in _loaded or _loaded[key].adapter != files.adapter:
        loaded = _loaded.get(key)
        _loaded.clear()  # before loading, so that a sweep over models never holds two, and a failure leaves none
        release_memory(placement.device)
        try:
            loaded = _with_adapter(loaded or _load(placement), files.adapter, files.base)
        finally:
            files.require_unchanged(is_loaded=False)
        _loaded[key] = loaded
    loaded, format = _loaded[key], placement.format
    if format not in loaded.bindings:
        kind = GenericBinding if format.is_generic else _BINDINGS[loaded.model.config.model_type]
        loaded.bindings[format] = kind(loaded.model, loaded.processor, format)
        loaded.bindings[format].is_ours = not isinstance(files.base, GivenModel)
    return loaded.bindings[format]


def unload() -> None:
    _loaded.clear()


def _load(placement: Placement) -> _Resident:
    base, adapter = placement.files.base, placement.files.adapter
    if isinstance(base, GivenModel):
        return _Resident(base.model, base.processor)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with explained(f"{base.source} on {placement.device} in {placement.dtype}"):
        skeleton = memory.skeleton(placement)
        memory.require_room(skeleton, placement)
        logger.info("Loading %s on %s in %s", base.source, placement.device, placement.quantization or placement.dtype)
        processor = transformers.AutoProcessor.from_pretrained(base.source, revision=base.hub_revision)
        require_whole_tokenizer(getattr(processor, "tokenizer", None), processor.chat_template, base.source)
        with _without_adapter(base, adapter) as (source, revision):
            model, report = transformers.AutoModelForImageTextToText.from_pretrained(
                source,
                revision=revision,
                dtype=getattr(torch, placement.dtype),
                device_map=memory.device_map(skeleton, placement),
                output_loading_info=True,
                **_quantising(skeleton, placement),
            )
    require_all_weights(report["missing_keys"], base.source)
    return _Resident(model.eval().requires_grad_(False), processor)


def _quantising(skeleton: Any, placement: Placement) -> dict[str, Any]:
    """The tower and the head keep their precision, as in the published quantised models."""
    if (placement.files.saved_quantization or "").startswith("bitsandbytes") or placement.quantization:
        require_library("bitsandbytes", "A model in int8 or int4")
    if placement.quantization is None:
        return {}
    config = transformers.BitsAndBytesConfig(
        load_in_8bit=placement.quantization == "int8",
        load_in_4bit=placement.quantization == "int4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=getattr(torch, placement.dtype),
        llm_int8_skip_modules=memory.outside_language_model(skeleton),
    )
    return {"quantization_config": config}


@contextmanager
def _without_adapter(base: Checkpoint, adapter: Adapter | None) -> Iterator[tuple[str, str | None]]:
    """transformers would load an adapter that lies beside the weights, and then not say what either of them lacks."""
    if adapter is None or not adapter.is_beside_base:
        yield base.source, base.hub_revision
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in base.folder().iterdir():
            if not file.name.startswith("adapter_"):
                Path(folder, file.name).symlink_to(file.resolve())
        yield folder, None


def _with_adapter(loaded: _Resident, adapter: Adapter | None, base: Checkpoint) -> _Resident:
    model = loaded.model
    if loaded.adapter is not None:
        model.delete_adapter("default")
        for parent, name, module in loaded.own_modules:
            setattr(parent, name, module)
    if adapter is None:
        return _Resident(model, loaded.processor)
    own_modules = [(parent, name, module) for parent in model.modules() for name, module in parent.named_children()]
    source = adapter.checkpoint.source
    with explained(f"the adapter {source} on {base.source}", "it was trained on this model"):
        report = model.load_adapter(source, adapter_kwargs={"revision": adapter.checkpoint.hub_revision})
    if strays := sorted({*report.missing_keys, *report.unexpected_keys}):
        raise UsageError(
            f"The adapter {source} and {base.source} disagree on {len(strays)} weights, such as {strays[0]}, which "
            "would be left out. Give the base that it was trained on, or merge it and give the merged model."
        )
    return _Resident(model.eval().requires_grad_(False), loaded.processor, adapter, {}, own_modules)
