"""A local model as one run uses it. Nothing here needs torch until the weights are asked for."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING

from vlmx.backends.checkpoint import Checkpoint
from vlmx.backends.device import device_kind

if TYPE_CHECKING:
    from vlmx.backends.local.families.binding import Binding


@dataclass(frozen=True, kw_only=True)
class InputFormat:
    """How one run hands frames to the model."""

    block_px: int
    frames_per_step: int
    as_video: bool
    tell_times: bool
    """The answer is a time, so frames that carry none get it in words."""
    thinking: bool


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A checkpoint on a device."""

    checkpoint: Checkpoint
    device: str
    dtype: str
    format: InputFormat
    one_at_a_time: bool = False
    """In half precision, rounding depends on what shares a batch. This gives every item the batch of one."""

    @property
    def key(self) -> tuple[str | bool, ...]:
        """The weights and the arithmetic, for store keys."""
        libraries = (version("torch"), version("transformers"))
        return self.checkpoint.revision, device_kind(self.device), self.dtype, self.one_at_a_time, *libraries

    def binding(self) -> "Binding":
        from vlmx.backends.local.loading import load_binding

        return load_binding(self)
