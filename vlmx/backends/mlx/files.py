"""Fetching an MLX checkpoint, once it is known to fit, and refusing what would be ignored in it."""

from collections.abc import Iterable
from pathlib import Path

import psutil

from vlmx.backends.checkpoint import Checkpoint
from vlmx.core.errors import UsageError


def fetched(checkpoint: Checkpoint) -> Path:
    from mlx_vlm.utils import get_model_path

    if not checkpoint.is_folder:
        _require_room(checkpoint.source, _listed_bytes(checkpoint))
    folder: Path = get_model_path(checkpoint.source, revision=checkpoint.hub_revision)
    refuse_adapter(checkpoint.source, folder.glob("*adapter*.safetensors"))
    _require_room(checkpoint.source, sum(file.stat().st_size for file in folder.iterdir() if _is_weights(file.name)))
    return folder


def refuse_adapter(source: str, adapter_files: Iterable[Path | None]) -> None:
    for file in filter(None, adapter_files):
        raise UsageError(
            f"{source} holds an adapter ({file.name}), which model=mlx does not apply. Merge it into its base and "
            "convert that with `python -m mlx_vlm.convert`, or give a PEFT adapter to model=qwen or model=hf."
        )


def capacity_bytes() -> int:
    """A Mac's GPU may use only a part of its memory."""
    import mlx.core as mx

    return int(mx.device_info().get("max_recommended_working_set_size") or psutil.virtual_memory().total)


def _require_room(source: str, needed: int) -> None:
    if needed > (capacity := capacity_bytes()):
        raise UsageError(
            f"{source} needs {needed / 1e9:.1f} GB for its weights, and MLX has {capacity / 1e9:.1f} GB here: "
            "use weights of fewer bits, or a smaller model."
        )


def _listed_bytes(checkpoint: Checkpoint) -> int:
    """With no way to the hub, nothing can be downloaded either."""
    from httpx2 import HTTPError
    from huggingface_hub import HfApi, RepoFile

    try:
        entries = HfApi().list_repo_tree(checkpoint.source, revision=checkpoint.revision)
        return sum(entry.size for entry in entries if isinstance(entry, RepoFile) and _is_weights(entry.path))
    except (OSError, HTTPError):
        return 0


def _is_weights(name: str) -> bool:
    return name.endswith(".safetensors") and not name.startswith((".", "consolidated"))  # Mistral ships them twice
