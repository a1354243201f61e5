"""The protocol of a run, as every backend receives it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from vlmx.core.checks import require_choice, require_range
from vlmx.core.declared import Carried, Operational, Probing, Tuned

CacheMode = Literal["dense", "identity", "default", "sparse"]
AnswerMode = Literal["generation", "option_logprobs"]
Control = Literal["none", "blind", "single_frame", "shuffled", "reversed", "random_reuse", "oracle_window"]

MAX_FRAME_COUNT = 8192
MAX_FRAME_SIZE = 4096


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The config keys of the same names; docs/configuration.md explains each."""

    frame_count: Tuned[int] = 8
    frame_size: int | None = None
    """None takes the model's own size."""
    max_tokens: int = 32
    answer_mode: AnswerMode = "generation"
    cache_mode: Tuned[CacheMode | None] = None
    """None takes the backend's default."""
    dense_reference: Probing[bool] = True
    control: Probing[Control] = "none"
    oracle_margin_s: Probing[float] = 60.0
    seed: Carried[Probing[int]] = 0
    feature_replay: Operational[bool] = True
    feature_cache_dir: Carried[Operational[Path]] = Path("outputs/cache")
    feature_cache_max_gb: Operational[float] = 50.0
    decode_timeout_s: Operational[float] = 120.0
    """How long the decoder may go without progress."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "feature_cache_dir", Path(self.feature_cache_dir).expanduser())
        require_range("frame_count", self.frame_count, 1, MAX_FRAME_COUNT)
        require_range("max_tokens", self.max_tokens, 1)
        require_range("seed", self.seed, 0)
        require_range("oracle_margin_s", self.oracle_margin_s, 0)
        require_range("feature_cache_max_gb", self.feature_cache_max_gb, 0)
        require_range("decode_timeout_s", self.decode_timeout_s, 0.1)
        require_choice("answer_mode", self.answer_mode, get_args(AnswerMode))
        require_choice("control", self.control, get_args(Control))
        if self.frame_size is not None:
            require_range("frame_size", self.frame_size, 16, MAX_FRAME_SIZE)
        if self.cache_mode is not None:
            require_choice("cache_mode", self.cache_mode, get_args(CacheMode))
