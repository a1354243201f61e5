"""Pixels travel to the device as bytes, and become a model's numbers there."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


class Normaliser:
    def __init__(
        self, mean: Sequence[float], std: Sequence[float], scale: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.device, self._dtype = device, dtype
        self._mean, self._std = (torch.tensor(values, dtype=torch.float32).to(device) / scale for values in (mean, std))

    @classmethod
    def like(cls, processor: Any, device: torch.device, dtype: torch.dtype) -> "Normaliser":
        """With the numbers of one of transformers' image or video processors."""
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0], [1.0])
        return cls(mean, std, processor.rescale_factor if processor.do_rescale else 1.0, device, dtype)

    def to_device(self, pixels: NDArray[np.uint8]) -> torch.Tensor:
        return torch.from_numpy(pixels).to(self.device)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """The colours are the last axis."""
        return pixels.float().sub_(self._mean).div_(self._std).to(self._dtype)
