"""Score against effective fresh frames, among runs of the same items, model and protocol."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from vlmx.analysis.answers import Arm
from vlmx.analysis.entries import Entry, Score
from vlmx.core.declared import Effect
from vlmx.runs.folder.identity import differences

T = TypeVar("T")
ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Point:
    entry: Entry
    arm: Arm
    fresh_frames: float
    score: Score

    def matches_or_beats(self, other: "Point") -> bool:
        return self.fresh_frames <= other.fresh_frames + ROUNDING and self.score.value >= other.score.value - ROUNDING


@dataclass(frozen=True, eq=False, kw_only=True)
class Policy:
    point: Point
    equivalents: tuple[Entry, ...]
    """Later runs that gave every item the same plan."""
    is_on_front: bool
    dominated_by: Point | None
    """A dense baseline that scores at least as much on no more frames."""


@dataclass(frozen=True, kw_only=True)
class TradeOff:
    """Each part is in order of fresh frames."""

    entries: tuple[Entry, ...]
    dense: tuple[Point, ...]
    policies: tuple[Policy, ...]

    @property
    def front(self) -> list[Policy]:
        return [policy for policy in self.policies if policy.is_on_front]

    def uncontrolled(self, control: Entry) -> Entry | None:
        """The run that differs from a control in nothing else."""
        plain = (entry for entry in self.entries if entry.control == "none")
        return next((e for e in plain if not differences(e.identity, control.identity, [Effect.PROBING])), None)

    def dense_arm_for(self, entry: Entry) -> Arm | None:
        """A run's own dense arm, or for a policy without one, the baseline on the same frames."""
        if entry.dense is not None or entry.role != "policy":
            return entry.dense
        return next((point.arm for point in self.dense if point.entry.sampling == entry.sampling), None)


def trade_off(entries: Sequence[Entry]) -> TradeOff:
    dense = _dense_curve(entries)
    points = [point for entry in entries if entry.role == "policy" and (point := point_of(entry))]
    merged = sorted(grouped(points, lambda point: point.entry.plans), key=lambda same: same[0].fresh_frames)
    rivals = [same[0] for same in merged]
    policies = tuple(
        Policy(
            point=point,
            equivalents=tuple(other.entry for other in others),
            is_on_front=not any(r.matches_or_beats(point) and not point.matches_or_beats(r) for r in rivals),
            dominated_by=next((baseline for baseline in dense if baseline.matches_or_beats(point)), None),
        )
        for point, *others in merged
    )
    return TradeOff(entries=tuple(entries), dense=dense, policies=policies)


def point_of(entry: Entry) -> Point | None:
    if entry.score is None or entry.fresh_frames is None:
        return None
    return Point(entry, entry.predicted, entry.fresh_frames, entry.score)


def grouped(values: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """In order of first appearance."""
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return list(groups.values())


def _dense_curve(entries: Sequence[Entry]) -> tuple[Point, ...]:
    """One point a frame count or rate: a dense run, or failing that another run's dense arm. Fewest errors first."""
    points = [point for entry in entries if entry.role == "dense" and (point := point_of(entry))]
    points += [
        Point(entry, entry.dense, entry.frames_shown, entry.dense_score)
        for entry in entries
        if entry.role in ("policy", "identity") and entry.dense and entry.dense_score and entry.frames_shown
    ]
    by_sampling = grouped(points, lambda point: point.entry.sampling)
    best = (min(same, key=lambda point: point.entry.run.summary["n_errors"]) for same in by_sampling)
    return tuple(sorted(best, key=lambda point: point.fresh_frames))
