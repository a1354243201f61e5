"""Deciding that a whole frame may take the last embedding, by the planner's block statistics."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlmx.core.errors import UsageError
from vlmx.core.protocols import Planner
from vlmx.reuse.planner import BlockPlanner

BLOCK_PX = 16


@dataclass(frozen=True)
class DuplicateRule:
    planner: BlockPlanner
    max_changed_share: float

    @classmethod
    def from_planner(cls, planner: Planner | None, max_changed_share: float) -> "DuplicateRule":
        planner = planner or BlockPlanner()
        if type(planner) is not BlockPlanner:
            raise UsageError(
                f"The retriever skips whole frames by BlockPlanner's statistics, so it cannot follow "
                f"{type(planner).__name__}. Use planner=default."
            )
        for name in (name for name in ("sticky_window", "fresh_share") if getattr(planner, name) is not None):
            raise UsageError(f"planner.{name} is for blocks, and the retriever skips whole frames. Leave it out.")
        if planner.reference != BlockPlanner.reference:
            raise UsageError(
                "planner.reference cannot apply: the retriever always compares a frame with the last one that it "
                "embedded. Leave it out."
            )
        return cls(planner, max_changed_share)

    def skips(self, held: NDArray[np.uint8], picture: NDArray[np.uint8], step: int, age: int) -> bool:
        """`held` is the last picture embedded, which `age` frames have reused. Against it, slow changes add up."""
        planner = self.planner
        if planner.refresh_interval and step % planner.refresh_interval == 0:
            return False
        if planner.max_age is not None and age >= planner.max_age:
            return False
        return self.changed_share(held, picture) <= self.max_changed_share

    def changed_share(self, before: NDArray[np.uint8], after: NDArray[np.uint8]) -> float:
        """The share of blocks that the planner would not reuse."""
        if overhang := -len(after) % BLOCK_PX:
            padding = ((0, overhang), (0, overhang), (0, 0))
            before, after = np.pad(before, padding, mode="edge"), np.pad(after, padding, mode="edge")
        return float(np.mean(~self.planner.reusable(self.planner.scores(before[None], after[None], BLOCK_PX))))
