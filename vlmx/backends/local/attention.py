"""Attention within every window of every frame of a pass, in as few calls as the device allows."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

_Rows = torch.Tensor | slice


def has_flash_attention(like: torch.Tensor) -> bool:
    return (
        like.is_cuda
        and like.dtype != torch.float32
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(like.device) >= (8, 0)
    )


class Windows:
    """Which fresh blocks attend to which held ones. It is worked out once, for all the layers with these windows.

    `fresh` and `held` are [steps, blocks] in the order of work: whether a block is computed, and its keys' row.
    """

    def __init__(
        self, fresh: NDArray[np.bool_], held: NDArray[np.int64], edges: tuple[int, ...], hidden: torch.Tensor
    ) -> None:
        starts = (np.arange(len(fresh))[:, None] * fresh.shape[1] + edges[:-1]).ravel()
        key_counts = np.tile(np.diff(edges), len(fresh))
        query_counts = np.add.reduceat(fresh.ravel().astype(int), starts)
        query_starts, is_asked = np.cumsum(query_counts) - query_counts, query_counts > 0
        self._device, patches = hidden.device, hidden.shape[1]
        self._packed: tuple[_Rows, torch.Tensor, torch.Tensor, int, int] | None = None
        self._groups: list[tuple[int, _Rows, _Rows]] = []
        if has_flash_attention(hidden):
            counts = patches * np.stack([query_counts[is_asked], key_counts[is_asked]])
            ends = torch.from_numpy(np.pad(counts.cumsum(axis=1), ((0, 0), (1, 0))).astype(np.int32)).to(self._device)
            keys = self._rows(held.ravel()[np.repeat(is_asked, key_counts)])
            self._packed = (keys, ends[0].clone(), ends[1].clone(), int(counts[0].max()), int(counts[1].max()))
            return
        for queries, size in sorted(set(zip(query_counts[is_asked], key_counts[is_asked], strict=True))):
            alike = np.flatnonzero((query_counts == queries) & (key_counts == size))[:, None]
            keys = self._rows(held.ravel()[starts[alike] + np.arange(size)])
            self._groups.append((len(alike), self._rows(query_starts[alike] + np.arange(queries)), keys))

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """[blocks, patches a block, heads, head width] each, to [fresh blocks, patches a block, width]."""
        if self._packed is not None:
            keys, *sizes = self._packed
            attended = varlen_attn(query.flatten(0, 1), key[keys].flatten(0, 1), value[keys].flatten(0, 1), *sizes)  # type: ignore[arg-type]
            return attended.reshape(*query.shape[:2], -1)  # type: ignore[union-attr]
        output = None
        for count, queries, keys in self._groups:
            parts = (query[queries], key[keys], value[keys])
            by_head = [part.unflatten(0, (count, -1)).flatten(1, 2).transpose(1, 2) for part in parts]
            attended = scaled_dot_product_attention(by_head[0], by_head[1], by_head[2]).transpose(1, 2)
            if len(self._groups) == 1:
                return attended.reshape(*query.shape[:2], -1)
            output = query.new_empty(query.shape) if output is None else output
            output[queries] = attended.reshape(-1, *query.shape[1:])
        assert output is not None
        return output.flatten(2)

    def _rows(self, numbers: NDArray[np.int64]) -> _Rows:
        """A slice where it can be, which copies nothing."""
        flat = numbers.ravel()
        if (np.diff(flat) == 1).all():
            return slice(int(flat[0]), int(flat[-1]) + 1)
        return torch.from_numpy(flat).to(self._device)
