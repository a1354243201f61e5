"""A vision tower run layer by layer on the fresh blocks of many frames. With every block fresh it is the dense one.

A block's keys and values at a layer depend only on the layer below, so no frame waits for the one before it.
docs/sparse.md gives the method.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlmx.backends.local.attention import Windows
from vlmx.backends.normalising import Normaliser


class Tower(ABC):
    """A loaded tower's own modules for one grid, in the pieces that a pass needs.

    `hidden` is always [blocks, patches a block, width], and `blocks` holds those blocks' numbers in reading order.
    """

    def __init__(self, layers: Sequence[Any], order: torch.Tensor, values_a_block: int) -> None:
        self.layers = layers
        self.order: NDArray[np.int64] = order.numpy()
        """Block numbers in the order of work, in which each attention window is one unbroken stretch."""
        self.values_a_step = values_a_block * len(order)
        """The size of one step's `hidden`, which a pass's memory follows."""

    @abstractmethod
    def embed(self, tiles: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
        """From normalised pixels as [blocks, frames a step, block height, block width, 3]."""

    @abstractmethod
    def project(self, layer: Any, hidden: torch.Tensor, places: Any) -> tuple[torch.Tensor, ...]:
        """Queries, keys and values, each as [blocks, patches a block, heads, head width]."""

    @abstractmethod
    def finish(self, layer: Any, hidden: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        """The rest of a layer, after attention."""

    @abstractmethod
    def merge(self, hidden: torch.Tensor) -> torch.Tensor:
        """One token a block, as [blocks, width]."""

    def places(self, blocks: torch.Tensor) -> Any:
        """What every layer's `project` needs to know of where these blocks are."""
        return None

    def tap(self, depth: int, hidden: torch.Tensor) -> torch.Tensor | None:
        """A further level of features taken after this layer, if the model has one."""
        return None

    def window_edges(self, depth: int) -> tuple[int, ...]:
        """Where this layer's attention windows begin and end in `order`."""
        return 0, len(self.order)


def as_product(convolution: Any, patches: torch.Tensor) -> torch.Tensor:
    """A convolution on [blocks, patches, *kernel]. As a matrix product it is many times faster on a GPU."""
    if isinstance(convolution, torch.nn.Conv2d | torch.nn.Conv3d):
        return torch.nn.functional.linear(patches.flatten(2), convolution.weight.flatten(1), convolution.bias)
    return convolution(patches.flatten(0, 1)).view(*patches.shape[:2], -1)  # an adapter has wrapped it


@dataclass(frozen=True)
class LastStep:
    """What a pass hands to the next when a clip is cut between them. Blocks are in the order of work."""

    keys_and_values: list[tuple[torch.Tensor, torch.Tensor]]
    features: torch.Tensor


@torch.inference_mode()
def tower_pass(
    tower: Tower,
    normalise: Normaliser,
    pixels: NDArray[np.uint8],
    fresh: NDArray[np.bool_],
    before: LastStep | None = None,
    *,
    hands_on: bool = False,
) -> tuple[torch.Tensor, LastStep | None]:
    """[steps, frames a step, height, width, 3] pixels to [steps, levels, blocks, width] features.

    The first step must be all fresh, unless `before` holds the step before it.
    """
    (steps, rows, columns), count, device = fresh.shape, len(tower.order), normalise.device
    mask = fresh.reshape(steps, count)[:, tower.order]
    step, place = np.nonzero(mask)
    # Each block's row in a table of the step before, if any, and then the fresh blocks. Later steps have higher rows.
    numbers = np.cumsum(mask).reshape(mask.shape) - 1 + (count if before else 0)
    held = np.maximum.accumulate(np.where(mask, numbers, np.arange(count) if before else 0), axis=0)
    reading = torch.from_numpy(held[:, np.argsort(tower.order)]).to(device)
    if before is not None and not len(step):
        return before.features[:, reading].transpose(0, 1), before
    last, blocks = (torch.from_numpy(numbers).to(device) for numbers in (held[-1], tower.order[place]))
    tiles = normalise.to_device(pixels).unflatten(3, (columns, -1)).unflatten(2, (rows, -1))
    tiles = tiles[torch.from_numpy(step).to(device), :, blocks // columns, :, blocks % columns]
    hidden, places = tower.embed(normalise(tiles), blocks), tower.places(blocks)
    edges = {tower.window_edges(depth) for depth in range(len(tower.layers))}
    windows = {each: Windows(mask, held, each, hidden) for each in edges}
    taps, kept = [], []
    for depth, layer in enumerate(tower.layers):
        query, key, value = tower.project(layer, hidden, places)
        if before is not None:
            key, value = (torch.cat(pair) for pair in zip(before.keys_and_values[depth], (key, value), strict=True))
        if hands_on:
            kept.append((key[last], value[last]))
        attended = windows[tower.window_edges(depth)].attend(query, key, value)
        del query, key, value  # before the MLP, which is a pass's peak
        hidden = tower.finish(layer, hidden, attended)
        if (tap := tower.tap(depth, hidden)) is not None:
            taps.append(tap)
    table = torch.stack([tower.merge(hidden), *taps])  # [levels, fresh blocks, width]
    table = table if before is None else torch.cat([before.features, table], dim=1)
    return table[:, reading].transpose(0, 1), LastStep(kept, table[:, last]) if hands_on else None
