"""One progress bar for a run or a whole sweep, with the scores so far and the time left."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

if TYPE_CHECKING:
    from vlmx.runs.loop import Recorder

_IN_A_LOG: dict[str, Any] = {"delay": 30, "mininterval": 30, "bar_format": "{l_bar}{bar}{r_bar}\n"}
_SCORES_LISTED = 6


class Progress:
    """Cells that have not begun are taken to be as large as those that have."""

    def __init__(self, cell_count: int) -> None:
        self._cells_left, self._sizes, self._done_before = cell_count, list[int](), 0
        self._bar: tqdm[Any] | None = None

    def expect(self, recorder: "Recorder | None") -> None:
        """None stands for a cell that was refused."""
        self._cells_left -= 1
        if recorder is not None:
            self._sizes.append(recorder.record.n_planned)
            self._done_before += recorder.record.n_planned - recorder.n_to_do

    def advance(self, rows: int, recorders: Sequence["Recorder"]) -> None:
        if self._bar is None:
            # No smoothing, since a clip's rows come in a burst.
            self._bar = tqdm(unit="item", smoothing=0, leave=False, **({} if sys.stderr.isatty() else _IN_A_LOG))
        bar, scores = self._bar, [score for each in recorders if (score := each.tally.score_so_far) is not None]
        bar.total = round(sum(self._sizes) * (1 + self._cells_left / len(self._sizes)))
        bar.initial, bar.n, self._done_before = bar.initial + self._done_before, bar.n + self._done_before, 0
        if len(scores) > _SCORES_LISTED:
            bar.set_postfix_str(f"scores {min(scores):.2f} to {max(scores):.2f}", refresh=False)
        elif scores:
            bar.set_postfix_str(f"score{'s' * (len(scores) > 1)} {' '.join(f'{s:.2f}' for s in scores)}", refresh=False)
        bar.update(rows)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
