"""One arm of a run, cut down to what pairing and scoring need."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import PurePath
from typing import Literal

import numpy as np

from vlmx.core.protocols import BenchmarkInfo
from vlmx.core.records import Row
from vlmx.core.values import digest
from vlmx.runs.folder.files import Run
from vlmx.scoring.rows import FOUND_IOU, arm_score, true_intervals
from vlmx.scoring.statistics import Stratum
from vlmx.scoring.tally import unit_of

ArmName = Literal["prediction", "dense"]
UNPARSED, FAILED = "unparsed", "error"
_READ_FROM = ("text", "truncated", "option_logprobs", "fallback_interval_s")


@dataclass(frozen=True, slots=True)
class Given:
    """What the model got for an item. None is unknown, as in an error row."""

    frames: str
    words: str | None
    """A digest of the prompt that the backend reports."""
    prompt: str | None
    """A digest of the benchmark's own."""
    video: str | None
    video_bytes: int | None
    folder_fps: float | None

    def has_other_prompt(self, other: "Given") -> bool:
        if self.words and other.words:
            return self.words != other.words
        return _are_known_to_differ(self.prompt, other.prompt)

    def has_other_footage(self, other: "Given") -> bool:
        facts = ("video", "video_bytes", "folder_fps")
        return any(_are_known_to_differ(getattr(self, name), getattr(other, name)) for name in facts)


@dataclass(frozen=True, slots=True)
class Answer:
    item_id: str
    asked: str
    """A digest of the question, options, gold answer and video's name. An id alone does not make two items one."""
    given: Given
    window_s: tuple[float | None, float | None]
    group: str
    unit: str
    pair_size: int
    """0 outside a pair."""
    score: float
    reading: int | tuple[float, ...] | str
    """The choice or the interval; or else `UNPARSED` or `FAILED`."""
    said: str | None
    """A digest of all that the reading is made from."""
    visual_tokens: int | None

    @property
    def is_right(self) -> bool:
        return self.score >= FOUND_IOU

    @property
    def is_read(self) -> bool:
        return not isinstance(self.reading, str)


@dataclass(frozen=True)
class Arm:
    run: Run
    name: ArmName
    answers: Mapping[str, Answer]


def read_arms(run: Run, rows: Iterable[Row] | None = None) -> tuple[Arm, Arm | None]:
    """A run's predictions, and its dense arm if it has one."""
    predicted, dense, has_dense = {}, {}, False
    for row in run.rows() if rows is None else rows:
        asked, given = _asked(row), _given(row)
        predicted[row["item_id"]] = _answer(row, "prediction", asked, given)
        dense[row["item_id"]] = _answer(row, "dense", asked, given)
        has_dense |= row["dense"] is not None
    return Arm(run, "prediction", predicted), Arm(run, "dense", dense) if has_dense else None


def is_imported(run: Run) -> bool:
    """Another tool's results, which record few settings and no plan."""
    return run.record.is_imported


def headline_strata(answers: Iterable[Answer], benchmark: BenchmarkInfo) -> list[Stratum]:
    """The units behind the headline score, as the summary counts them: half a pair is left out."""
    if benchmark.headline == "pair_accuracy":
        pairs = defaultdict(list)
        for answer in answers:
            pairs[answer.unit].append(answer)
        whole = (pair for pair in pairs.values() if len(pair) == pair[0].pair_size)
        scored = [(pair[-1], prod(answer.score for answer in pair)) for pair in whole]
    else:
        scored = [(answer, answer.score) for answer in answers]
    is_macro = benchmark.average == "macro"
    return strata_of((answer.group if is_macro else "", answer.unit, score) for answer, score in scored)


def strata_of(values: Iterable[tuple[str, str, float]]) -> list[Stratum]:
    """From (stratum, unit, value), in order of first appearance."""
    strata: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for stratum, unit, value in values:
        strata[stratum][unit].append(value)
    return [
        (np.array([sum(unit) for unit in units.values()], float), np.array([len(unit) for unit in units.values()]))
        for units in strata.values()
    ]


def mean_of(strata: Sequence[Stratum]) -> float:
    return float(np.mean([sums.sum() / counts.sum() for sums, counts in strata]))


def _asked(row: Row) -> str:
    words = [" ".join(text.split()) for text in (row["question"], *row["options"])]
    interval_s = [float(end_s) for interval in true_intervals(row) for end_s in interval or ()]
    return digest([(words, row["answer_index"], interval_s, PurePath(row["video"]).stem)])


def _given(row: Row) -> Given:
    words = [row["prompt"], row["system_prompt"], row["reply_prefix"]]
    return Given(
        frames=digest([row["frame_times_s"]]),
        words=None if row["prompt"] is None else digest(words),
        prompt=row.get("prompt_digest"),
        video=row.get("video_digest"),
        video_bytes=row.get("video_bytes"),
        folder_fps=row["folder_fps"],
    )


def _are_known_to_differ(first: object, second: object) -> bool:
    return first is not None and second is not None and first != second


def _answer(row: Row, arm: ArmName, asked: str, given: Given) -> Answer:
    reply = row[arm]
    reading: int | tuple[float, ...] | str = FAILED
    if reply is not None:
        choice, interval_s = reply.get("choice_index"), reply.get("interval_s")
        reading = choice if choice is not None else tuple(interval_s) if interval_s else UNPARSED
    return Answer(
        item_id=row["item_id"],
        asked=asked,
        given=given,
        window_s=(row["clip_start_s"], row["clip_end_s"]),
        group=row["group"],
        unit=unit_of(row),
        pair_size=0 if row["pair_id"] is None else row["pair_size"],
        score=arm_score(row, arm),
        reading=reading,
        said=None if reply is None else digest([[reply.get(name) for name in _READ_FROM]]),
        visual_tokens=None if reply is None else reply.get("visual_tokens"),
    )
