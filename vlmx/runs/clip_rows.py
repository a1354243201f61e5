"""Putting clips to a backend. Whatever it does, every item comes back as exactly one scored row."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from vlmx.core.errors import ItemError, UsageError, VideoError
from vlmx.core.protocols import Backend, Benchmark, BenchmarkInfo
from vlmx.core.records import Clip, Item, Outcome, Prompt, Query, Row, View
from vlmx.core.settings import Settings
from vlmx.runs.folder.results_file import encode_row
from vlmx.runs.folder.rows import unscored_row
from vlmx.runs.preflight import require_expected_duration
from vlmx.scoring.rows import score_row

logger = logging.getLogger(__name__)

ClipItems = tuple[Clip, list[Item]]


class Examiner:
    """`selected` is every shard's items, so that a row has the same position in whichever shard it runs."""

    def __init__(
        self, benchmark: Benchmark, info: BenchmarkInfo, backend: Backend, settings: Settings, selected: Sequence[Item]
    ) -> None:
        self._benchmark, self._info, self.backend, self._settings = benchmark, info, backend, settings
        self._positions = {item.item_id: position for position, item in enumerate(selected)}
        self._pair_sizes = Counter(item.pair_id for item in selected if item.pair_id is not None)

    def by_clip(self, items: Iterable[Item]) -> list[ClipItems]:
        clips: dict[Clip, list[Item]] = defaultdict(list)
        for item in items:
            clips[self._clip_for(item)].append(item)
        return list(clips.items())

    def rows(self, clip: Clip, items: Sequence[Item]) -> Iterator[Row]:
        waiting = {item.item_id: item for item in items}
        views: dict[str, View] = {}
        queries = [
            Query(item.item_id, item.question, item.options, partial(self._prompt, _without_gold(item), views))
            for item in items
        ]
        try:
            if not clip.path.exists():
                raise VideoError(f"{clip.path} is missing. {self._benchmark.missing_video_remedy(items[0])}")
            for outcome in self.backend.answer(clip, queries):
                if outcome.item_id not in waiting or (outcome.prediction is None) == (outcome.error is None):
                    raise ItemError(f"The backend's outcome for {outcome.item_id} is repeated, unasked for or empty.")
                outcome = replace(outcome, windows_s=outcome.windows_s or clip.focus_s)
                row = self._row(waiting[outcome.item_id], outcome, views.get(outcome.item_id))
                encode_row(row)  # a value that JSON cannot hold, such as NaN, fails here and not the whole run
                del waiting[outcome.item_id]
                yield row
            cause, kind = "The backend gave no answer.", "item"
        except UsageError:
            raise
        except ItemError as error:
            cause, kind = str(error), "video" if isinstance(error, VideoError) else "item"
        except Exception as error:  # one odd clip must not end a week-long run
            logger.debug("Unexpected failure on %s", clip.path, exc_info=True)
            cause, kind = f"{type(error).__name__}: {error}", "item"
        for item_id, item in waiting.items():
            yield self._row(item, Outcome(item_id=item_id, error=cause, details={"failed": kind}), None)

    def _row(self, item: Item, outcome: Outcome, view: View | None) -> Row:
        row = unscored_row(
            item,
            outcome,
            position=self._positions[item.item_id],
            pair_size=self._pair_sizes[item.pair_id or ""],
            duration_s=None if view is None else view.duration_s,
        )
        return score_row(row, self._info)

    def _prompt(self, item: Item, views: dict[str, View], view: View) -> Prompt:
        require_expected_duration(item, view.duration_s)
        views[item.item_id] = view
        return self._benchmark.prompt(item, view)

    def _clip_for(self, item: Item) -> Clip:
        if self._settings.control != "oracle_window" or item.interval_s is None:
            return item.clip
        # The event lies anywhere in the window, or its centre would give the answer away.
        slack_s = 2 * self._settings.oracle_margin_s
        before_s = min(random.Random(f"{self._settings.seed}:{item.item_id}").uniform(0, slack_s), item.interval_s[0])
        window = (round(item.interval_s[0] - before_s, 3), round(item.interval_s[1] + slack_s - before_s, 3))
        return replace(item.clip, focus_s=(window,))


def _without_gold(item: Item) -> Item:
    return replace(item, answer_index=None, interval_s=None)
