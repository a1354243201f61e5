"""Minimal Video Pairs: two near-identical videos with opposite answers, scored as one."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import ClassVar

from vlmx.assets.sources import Source
from vlmx.benchmarks.prompts import choice_prompt, lettered
from vlmx.benchmarks.published.benchmark import PublishedBenchmark
from vlmx.benchmarks.published.hub_tables import HubRow, index_of_answer, relative_video, stored_row_count, table_rows
from vlmx.benchmarks.published.mvp_sources import video_sources
from vlmx.benchmarks.tables.cells import as_list
from vlmx.core.presets import published_under
from vlmx.core.protocols import BenchmarkInfo
from vlmx.core.records import Clip, Item, Prompt, View

logger = logging.getLogger(__name__)

SUBSETS = ("human_object_interactions", "robot_object_interactions", "intuitive_physics", "temporal_reasoning")
_COLUMNS = ("video_id", "video_path", "question", "candidates", "answer")
_REPEATED_ROWS = 28
_RULES = {"official": "mvp", "lmms_eval": "mvp", "vlmaxxing": "vlmaxxing"}


class MVP(PublishedBenchmark):
    """The full split."""

    folder_name = "mvp"
    repo_id = "facebook/minimal_video_pairs"
    name: ClassVar[str] = "mvp"
    split: ClassVar[str] = "full"
    row_counts: ClassVar[tuple[int, ...]] = (54_828, 54_800)
    """The paper does not say whether it counts the hub's 28 repeated rows."""

    def info(self) -> BenchmarkInfo:
        return BenchmarkInfo(
            name=self.name,
            headline="pair_accuracy",
            average="macro",
            protocol=self.protocol,
            official_rule=_RULES[self.protocol],
            full_item_count=None if self._is_whole_by_either_count() else self.row_counts[0],
            full_groups=SUBSETS,
            **published_under(self.protocol, "mvp_paper"),
        )

    def _is_whole_by_either_count(self) -> bool:
        """Only then may the tables themselves say how many items the benchmark has."""
        if len(self.row_counts) == 1:
            return False
        stored = stored_row_count(self.tables_dir, self.table_patterns())
        return stored - _REPEATED_ROWS in self.row_counts

    def table_patterns(self) -> Sequence[str]:
        return [f"{subset}/{self.split}-*.parquet" for subset in SUBSETS]

    def parse_tables(self, tables_dir: Path) -> list[Item]:
        items: list[Item] = []
        patterns = dict(zip(SUBSETS, self.table_patterns(), strict=True))
        for subset, pattern in self.held_tables(tables_dir, patterns).items():
            items += self._whole_pairs(
                self.parse_rows(table_rows(tables_dir, pattern), _COLUMNS, partial(self._item, subset))
            )
        self.check_row_count(len(items), *self.row_counts)
        return items

    def _item(self, subset: str, _: int, row: HubRow) -> Item:
        row_id = str(row["video_id"])
        options = tuple(map(str, as_list(row["candidates"])))
        if len(options) != 2 or "_" not in row_id:
            raise ValueError("expected two candidates, and a video_id that ends in its place in a pair, such as _1")
        video = relative_video(PurePosixPath(row["video_path"].lstrip("/")).as_posix())
        return Item(
            item_id=f"{self.name}:{subset}:{row_id}",
            clip=Clip(self.find_video(video)),
            question=row["question"],
            options=options,
            answer_index=index_of_answer(row["answer"], options),
            group=subset,
            video_id=video,
            pair_id=f"{subset}:{row_id.rpartition('_')[0]}",
            tags={"source": video.partition("/")[0]},
            extra={"row_id": row_id},
        )

    def _whole_pairs(self, rows: Sequence[Item]) -> list[Item]:
        first: dict[str, Item] = {}
        clashing = {row.pair_id for row in rows if first.setdefault(row.item_id, row) != row}
        if repeats := sum(first[row.item_id] == row for row in rows) - len(first):
            logger.info("Left out %d rows of %s that repeat others exactly.", repeats, rows[0].group)
        sizes, paired = Counter(item.pair_id for item in first.values()), []
        for item in first.values():
            if item.pair_id in clashing:
                self._faults.append(f"{item.item_id}: MVP's table has two different rows for one id of its pair.")
            elif (size := sizes[item.pair_id]) != 2:
                self._faults.append(f"{item.item_id}: MVP's pair {item.pair_id} has {size} row(s), not two.")
            else:
                paired.append(item)
        return paired

    def prompt(self, item: Item, view: View) -> Prompt:
        if self.protocol == "vlmaxxing":
            return choice_prompt(item.question, item.options)
        return Prompt(
            f"Question: {item.question}\nOption:\n{lettered(item.options, '({label}) {text}')} \n"
            "Even when unsure, always answer with a single letter from A or B, format exactly like: 'Answer: A/B'."
        )

    def sources(self, items: Sequence[Item]) -> Sequence[Source]:
        return video_sources(frozenset(item.video_id for item in items))


class MVPMini(MVP):
    """The split that published scores use."""

    name = "mvp_mini"
    split = "mini"
    row_counts = (18_416,)
