"""Qwen's vision towers, taken apart for a pass."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import vision_utils
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision

from vlmx.backends.local.sparse import Tower, as_product

_FAST_WIDTH = 64


class _QwenTower(Tower):
    def __init__(self, visual: Any, grid: torch.Tensor, order: torch.Tensor) -> None:
        super().__init__(visual.blocks, order, visual.spatial_merge_size**2 * visual.patch_embed.embed_dim)
        self._visual, self._per_block = visual, visual.spatial_merge_size**2
        position_ids = vision_utils.get_vision_position_ids(grid, visual.spatial_merge_size).to(visual.device)
        rotations = visual.rotary_emb(position_ids, position_ids)
        self._cos, self._sin = (part.unflatten(0, (-1, self._per_block)) for part in rotations)

    def embed(self, tiles: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
        embed, merged = self._visual.patch_embed, self._visual.spatial_merge_size
        cut = (merged, embed.patch_size)
        patches = tiles.unflatten(3, cut).unflatten(2, cut).permute(0, 2, 4, 6, 1, 3, 5)
        patches = patches.expand(-1, -1, -1, -1, embed.temporal_patch_size, -1, -1)  # an image stands for a pair
        return as_product(embed.proj, patches.flatten(1, 2))

    def places(self, blocks: torch.Tensor) -> Any:
        return self._cos[blocks], self._sin[blocks]

    def project(self, layer: Any, hidden: torch.Tensor, places: Any) -> tuple[torch.Tensor, ...]:
        query, key, value = layer.attn.qkv(layer.norm1(hidden)).unflatten(-1, (3, layer.attn.num_heads, -1)).unbind(2)
        return *apply_rotary_pos_emb_vision(query, key, *places), value

    def finish(self, layer: Any, hidden: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        hidden = hidden + layer.attn.proj(attended)
        return hidden + self.feed_forward(layer.mlp, layer.norm2(hidden))

    def feed_forward(self, mlp: Any, hidden: torch.Tensor) -> torch.Tensor:
        return mlp(hidden)

    def merge(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._visual.merger(hidden.flatten(0, 1))


class Qwen2Tower(_QwenTower):
    """Every layer attends to the whole frame."""

    def __init__(self, visual: Any, grid: torch.Tensor) -> None:
        super().__init__(visual, grid, torch.arange(int(grid.prod()) // visual.spatial_merge_size**2))


class Qwen25Tower(_QwenTower):
    """Most layers attend within windows, so blocks are worked on window by window."""

    def __init__(self, visual: Any, grid: torch.Tensor, *, may_widen: bool = True) -> None:
        order, patch_edges = vision_utils.get_vision_window_index(
            grid, visual.spatial_merge_size, visual.window_size, visual.patch_size
        )
        super().__init__(visual, grid, order)
        self._window_edges = tuple((patch_edges // self._per_block).tolist())
        self._widened = {layer.mlp: _widened(layer.mlp) if may_widen else None for layer in visual.blocks}

    def feed_forward(self, mlp: Any, hidden: torch.Tensor) -> torch.Tensor:
        if (weights := self._widened[mlp]) is None:
            return mlp(hidden)
        gate, gate_bias, up, up_bias, down = weights
        inner = mlp.act_fn(F.linear(hidden, gate, gate_bias)) * F.linear(hidden, up, up_bias)
        return F.linear(inner, down, mlp.down_proj.bias)

    def window_edges(self, depth: int) -> tuple[int, ...]:
        return super().window_edges(depth) if depth in self._visual.fullatt_block_indexes else self._window_edges


class Qwen3Tower(Qwen2Tower):
    """Adds learned positions, and for Qwen3-VL the deepstack levels."""

    def __init__(self, visual: Any, grid: torch.Tensor) -> None:
        super().__init__(visual, grid)
        corners, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid.to(visual.device),
            num_grid_per_side=visual.num_grid_per_side,
            mode=visual.interpolation_mode,
            align_corners=visual.interpolation_align_corners,
            spatial_merge_size=visual.spatial_merge_size,
        )
        positions = (visual.pos_embed(corners) * weights[:, :, None]).sum(1).to(visual.dtype)
        self._positions = positions.unflatten(0, (-1, self._per_block))
        depths, mergers = getattr(visual, "deepstack_visual_indexes", ()), getattr(visual, "deepstack_merger_list", ())
        self._deepstack = dict(zip(depths, mergers, strict=True))

    def embed(self, tiles: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
        return super().embed(tiles, blocks) + self._positions[blocks]

    def tap(self, depth: int, hidden: torch.Tensor) -> torch.Tensor | None:
        return self._deepstack[depth](hidden.flatten(0, 1)) if depth in self._deepstack else None


def _widened(mlp: Any) -> list[torch.Tensor] | None:
    """The published width of 3,420 keeps a GPU off its fast kernels. Zeros widen it, and change no result.

    The module's weights become views of the wider ones, so it keeps its shape and no memory is spent.
    """
    gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if any(type(linear) is not torch.nn.Linear for linear in (gate, up, down)) or (width := down.in_features) % 8 == 0:
        return None
    if not hasattr(mlp, "widened"):
        extra, narrow = -width % _FAST_WIDTH, (gate.weight, gate.bias, up.weight, up.bias)
        mlp.widened = [F.pad(weight.data, (0, 0) * (weight.ndim - 1) + (0, extra)) for weight in narrow]
        mlp.widened.append(F.pad(down.weight.data, (0, extra)))
        for weight, wide in zip((*narrow, down.weight), mlp.widened, strict=True):
            weight.data = wide[tuple(map(slice, weight.shape))]
    return list(mlp.widened)
