"""Spending a share of a clip's blocks, so that methods meet at equal cost."""

import numpy as np
from numpy.typing import NDArray


def highest(scores: NDArray[np.floating], share: float) -> NDArray[np.bool_]:
    """The whole first step, and then the highest of the later steps' scores until `share` of all blocks is taken.

    `scores` is [steps after the first, rows, columns]. Equal scores go to the earlier step.
    """
    chosen = np.zeros((len(scores) + 1, *scores.shape[1:]), dtype=bool)
    chosen[0] = True
    left = max(0, round(share * chosen.size) - chosen[0].size)
    chosen[1:].reshape(-1)[np.argsort(-scores.ravel(), kind="stable")[:left]] = True
    return chosen
