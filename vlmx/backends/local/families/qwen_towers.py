"""Qwen's vision towers, taken apart for a pass."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import vision_utils
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision

from vlmx.backends.local.sparse import Tower

_FAST_WIDTH = 64


class _QwenTower(Tower):
    def __init__(self, visual: Any, grid: torch.Tensor, order: torch.Tensor) -> None:
        super().__init__(visual.blocks, order, visual.spatial_merge_size**2 * visual.patch_embed.embed_dim)
        self._visual, self._per_block = visual, visual.spatial_merge_size**2
        position_ids = vision_utils.get_vision_position_ids(grid, visual.spatial_merge_size).to(visual.device)
        rotations = visual.rotary_emb(position_ids, position_ids)
        self._cos, self._sin = (part.unflatten(0, (-1, self._per_block)) for part in rotations)

    def embed(self, tiles: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
        """The convolution's steps do not overlap, so it is a matrix product, which is many times faster on a GPU."""
        convolution, merged = self._visual.patch_embed.proj, self._visual.spatial_merge_size
        frames, px, _ = convolution.kernel_size
        patches = tiles.unflatten(3, (merged, px)).unflatten(2, (merged, px)).permute(0, 2, 4, 6, 1, 3, 5)
        patches = patches.expand(-1, -1, -1, -1, frames, -1, -1)  # an image stands for both frames of a pair
        return F.linear(
            patches.reshape(len(tiles), self._per_block, -1), convolution.weight.flatten(1), convolution.bias
        )

    def places(self, blocks: torch.Tensor) -> Any:
        return self._cos[blocks], self._sin[blocks]

    def project(self, layer: Any, hidden: torch.Tensor, places: Any) -> tuple[torch.Tensor, ...]:
        query, key, value = layer.attn.qkv(layer.norm1(hidden)).unflatten(-1, (3, layer.attn.num_heads, -1)).unbind(2)
        return *apply_rotary_pos_emb_vision(query, key, *places), value

    def finish(self, layer: Any, hidden: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        hidden = hidden + layer.attn.proj(attended)
        return hidden + layer.mlp(layer.norm2(hidden))

    def merge(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._visual.merger(hidden.flatten(0, 1))


class Qwen2Tower(_QwenTower):
    """Every layer attends to the whole frame."""

    def __init__(self, visual: Any, grid: torch.Tensor) -> None:
        super().__init__(visual, grid, torch.arange(int(grid.prod()) // visual.spatial_merge_size**2))


class Qwen25Tower(_QwenTower):
    """Most layers attend within windows, so blocks are worked on window by window."""

    def __init__(self, visual: Any, grid: torch.Tensor) -> None:
        order, patch_edges = vision_utils.get_vision_window_index(
            grid, visual.spatial_merge_size, visual.window_size, visual.patch_size
        )
        super().__init__(visual, grid, order)
        self._window_edges = tuple((patch_edges // self._per_block).tolist())
        for layer in visual.blocks:
            _widen(layer.mlp)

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


def _widen(mlp: Any) -> None:
    """The published width of 3,420 keeps a GPU off its fast kernels. Zeros widen it, and change no result."""
    if mlp.down_proj.in_features % 8 == 0:
        return
    extra = -mlp.down_proj.in_features % _FAST_WIDTH
    for linear in (mlp.gate_proj, mlp.up_proj):
        linear.weight.data, linear.bias.data = F.pad(linear.weight, (0, 0, 0, extra)), F.pad(linear.bias, (0, extra))
        linear.out_features += extra
    mlp.down_proj.weight.data = F.pad(mlp.down_proj.weight, (0, extra))
    mlp.down_proj.in_features += extra
