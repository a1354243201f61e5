"""A local model as one run uses it. Nothing here needs torch until the weights are asked for."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

from vlmx.backends.device import device_kind
from vlmx.backends.local.files import ModelFiles

Quantization = Literal["int8", "int4"]


@dataclass(frozen=True, kw_only=True)
class InputFormat:
    """How one run hands frames to the model."""

    block_px: int
    frames_per_step: int
    as_video: bool
    tell_times: bool
    """The answer is a time, so frames that carry none get it in words."""
    thinking: bool
    is_generic: bool = False
    """The model is driven only through the calls that all of transformers' have."""

    @property
    def pixels_a_token(self) -> int:
        return self.block_px**2 * self.frames_per_step


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A model's files on a device."""

    files: ModelFiles
    device: str
    dtype: str
    format: InputFormat
    quantization: Quantization | None = None
    device_map: Literal["auto"] | tuple[tuple[str, str | int], ...] | None = None
    one_at_a_time: bool = False
    """Outside plain float32, rounding depends on what shares a batch. This gives every item the batch of one."""

    @property
    def is_quantised(self) -> bool:
        return bool(self.quantization or self.files.saved_quantization)

    @property
    def tower_key(self) -> tuple[Any, ...]:
        """The weights and the arithmetic behind the features, for store keys."""
        adapter, libraries = self.files.adapter, (version("torch"), version("transformers"))
        weights = (self.files.base.revision, adapter.checkpoint.revision if adapter and adapter.touches_tower else None)
        return *weights, device_kind(self.device), self.dtype, self.one_at_a_time, *libraries

    @property
    def key(self) -> tuple[Any, ...]:
        """The same for replies."""
        return *self.tower_key, self.files.adapter and self.files.adapter.checkpoint.revision, self.quantization

    def binding(self) -> Any:
        """A `Binding`, or for a generic format a `GenericBinding`."""
        from vlmx.backends.local.loading import load_binding

        return load_binding(self)
