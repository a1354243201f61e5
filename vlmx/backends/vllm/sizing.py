"""`fit=native` for a served model: its rule, what the server is told, and the count that shows it was obeyed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from vlmx.backends.checkpoint import Checkpoint
from vlmx.backends.local.families.known import family_of, native_rule
from vlmx.backends.vllm.connection import Json
from vlmx.core.errors import UsageError
from vlmx.video.native import NativeRule

_NO_LIMIT_PX = 2**33
_SHORTEST_RUN = 4


@dataclass(frozen=True)
class Sizing:
    own_rule: NativeRule
    """The checkpoint's."""
    rule: NativeRule
    """With the run's bounds."""

    def visual_tokens(self, frame_count: int, shape: tuple[int, int]) -> int:
        return self._steps(frame_count) * (shape[0] // self.rule.block_px) * (shape[1] // self.rule.block_px)

    def for_sized_frames(self) -> Json:
        """Bounds that leave our frames as they are. They never vary, as the server builds a processor for each set."""
        return {"size": {"shortest_edge": 1, "longest_edge": _NO_LIMIT_PX}}

    def for_a_file(self, frame_count: int) -> Json:
        """The run's bounds as the model's processor takes them: for the whole video, or for a frame."""
        rule, count = self.rule, self._steps(frame_count) * self.own_rule.frames_per_step
        least = max(rule.min_pixels * count, rule.min_total_pixels)
        most = min((rule.max_pixels or _NO_LIMIT_PX) * count, rule.total_pixels or _NO_LIMIT_PX)
        share = count if self.own_rule.total_pixels is None else 1
        return {"size": {"shortest_edge": max(int(min(least, most) / share), 1), "longest_edge": int(most / share)}}

    def _steps(self, frame_count: int) -> int:
        return -(-frame_count // self.own_rule.frames_per_step)


class _AnyQwen(Checkpoint):
    def config(self) -> dict[str, Any]:
        """A mixture of experts sizes frames as its dense twin does."""
        config = super().config()
        return config | {"model_type": str(config.get("model_type")).removesuffix("_moe")}


def rule_of(source: str, *, as_video: bool) -> NativeRule:
    """From the small files of a folder or a hub model, since a server does not tell its pixel bounds."""
    checkpoint = _AnyQwen.latest(source)
    try:
        rule = native_rule(family_of(checkpoint), checkpoint, as_video=as_video)
    except (UsageError, OSError, ValueError):
        rule = None
    if rule is None or rule.square_px is not None:
        raise UsageError(
            f"fit=native takes its rule from the config and processor files of a Qwen model, and vlmx finds none at "
            f"{source}. Set model.processor to the served model's hub id or to a folder with those JSON files, "
            "or use fit=letterbox with frame_size."
        )
    return rule


def placeholder_in(token_ids: Sequence[int]) -> int | None:
    """The token that stands for each visual one. In the test card's prompt nothing else repeats as it does."""
    length, token_id = max(((len(list(run)), token_id) for token_id, run in groupby(token_ids)), default=(0, 0))
    return token_id if length >= _SHORTEST_RUN else None
