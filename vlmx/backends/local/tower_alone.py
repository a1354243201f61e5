"""The tower of a Qwen3-VL or Qwen3.5 checkpoint, loaded without its language model."""

import json
import logging
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import transformers
from safetensors import safe_open

from vlmx.backends.checkpoint import Checkpoint
from vlmx.backends.load_checks import explained
from vlmx.backends.local.families.qwen_towers import Qwen3Tower
from vlmx.backends.local.model import Placement
from vlmx.backends.local.sparse import Tower
from vlmx.backends.normalising import Normaliser
from vlmx.core.errors import UsageError

logger = logging.getLogger(__name__)

_PREFIX = "model.visual."


@dataclass(frozen=True, kw_only=True)
class TowerPlacement(Placement):
    """Its features have the store keys of the whole model's."""

    def binding(self) -> "TowerBinding":
        return _load(self)


class TowerBinding:
    """As much of a `Binding` as an encoder needs."""

    def __init__(self, visual: Any, pictures: Any) -> None:
        self.visual = visual
        self.normaliser = Normaliser.like(pictures, visual.device, visual.dtype)
        self.tower = lru_cache(maxsize=8)(self._new_tower)

    def _new_tower(self, grid: tuple[int, ...]) -> Tower:
        patches = (blocks * self.visual.spatial_merge_size for blocks in grid)
        return Qwen3Tower(self.visual, torch.tensor([[1, *patches]]))


@lru_cache(maxsize=1)
def _load(placement: TowerPlacement) -> TowerBinding:
    base = placement.files.base
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logger.info("Loading the tower of %s on %s in %s", base.source, placement.device, placement.dtype)
    with explained(f"the tower of {base.source} on {placement.device}"):
        reader: Any = transformers.AutoVideoProcessor if placement.format.as_video else transformers.AutoImageProcessor
        pictures = reader.from_pretrained(base.source, revision=base.hub_revision)
        config = transformers.AutoConfig.from_pretrained(base.source, revision=base.hub_revision).vision_config
        visual, report = transformers.MODEL_MAPPING[type(config)].from_pretrained(
            None,
            config=config,
            state_dict=_weights(base),
            dtype=getattr(torch, placement.dtype),
            output_loading_info=True,
        )
        if strays := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise UsageError(
                f"model.encoder={base.source} lacks or has quantised {len(strays)} of the tower's weights, such as "
                f"{strays[0]}. Give a whole checkpoint in safetensors files, with its tower unquantised."
            )
        visual = visual.to(placement.device).eval().requires_grad_(False)
    placement.files.require_unchanged(is_loaded=False)
    return TowerBinding(visual, pictures)


def _weights(base: Checkpoint) -> dict[str, torch.Tensor]:
    """Only the files that hold the tower are downloaded, and only its tensors are read."""
    filenames = {"model.safetensors"}
    if index := base.read("model.safetensors.index.json"):
        filenames = {file for name, file in json.loads(index)["weight_map"].items() if name.startswith(_PREFIX)}
    weights: dict[str, torch.Tensor] = {}
    for path in filter(None, map(base.path, sorted(filenames))):
        with safe_open(path, "pt") as file:
            names = [name for name in list(file.keys()) if name.startswith(_PREFIX)]
            weights |= {name.removeprefix(_PREFIX): file.get_tensor(name) for name in names}
    return weights
