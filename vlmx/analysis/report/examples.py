"""The items that a report shows one by one: which they are, and their rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from vlmx.analysis.answers import FAILED, UNPARSED, Arm
from vlmx.analysis.item.lookup import rows_of
from vlmx.analysis.policy.front import T, grouped
from vlmx.analysis.report.sections import Line, Section
from vlmx.core.quoting import override_value, shell_word
from vlmx.core.records import Row

KINDS = {
    "unparsed": "unparsed replies",
    "error": "errors",
    "changed": "answers that differ from dense",
    "wrong": "wrong answers",
    "search": "search failures",
    "localisation": "localisation failures",
    "found": "events found",
}
"""An item of a run is of the first kind that fits it."""
_UNREAD: Mapping[object, str] = {UNPARSED: "unparsed", FAILED: "error"}
_STARTS = 8
"""Runs start at so many places among the items: with one all would show the same, and each more is more to decode."""


@dataclass(frozen=True)
class Example:
    line: Line
    row: Row
    is_compared: bool
    dense_reply: Row | None
    """None where there is no dense arm, or it failed."""

    @property
    def command(self) -> str:
        run, item = override_value(str(self.line.entry.run.path)), override_value(self.row["item_id"])
        return " ".join(map(shell_word, ["vlmx", "show", f"runs=[{run}]", f"item={item}"]))


@dataclass(frozen=True)
class Examples:
    """Of one kind, in one section. A run's are together."""

    shown: Sequence[Example]
    total_by_tag: Mapping[str, int]

    @property
    def total(self) -> int:
        return sum(self.total_by_tag.values())


class _Pick(NamedTuple):
    kind: str
    tag: str
    item_id: str


def choose_examples(sections: Sequence[Section], limit: int) -> list[dict[str, Examples]]:
    """For each section, by kind. Unparsed replies have first call on half the places; then all kinds take turns."""
    ids = [_ids_by_kind(section) for section in sections]
    queues = {kind: _in_turn(_queue(kind, each[kind]) for each in ids if kind in each) for kind in KINDS}
    picks = list(islice(queues["unparsed"], (limit + 1) // 2))
    picks += islice(_in_turn([*(queues[kind] for kind in KINDS if kind != "unparsed"), queues["unparsed"]]), limit)
    by_run = {same[0].tag: same for same in grouped(picks[:limit], lambda pick: pick.tag)}
    chosen = []
    for section, by_kind in zip(sections, ids, strict=True):
        shown = defaultdict(list)
        for line in _by_interest(section):
            for kind, example in _read(section, line, by_run[line.tag]) if line.tag in by_run else ():
                shown[kind].append(example)
        totals = {kind: {tag: len(each) for tag, each in by_kind[kind].items()} for kind in KINDS if kind in by_kind}
        chosen.append({kind: Examples(shown[kind], totals[kind]) for kind in totals})
    return chosen


def _by_interest(section: Section) -> list[Line]:
    """The best runs first, and controls last."""
    lines = section.lines.values()
    return sorted(lines, key=lambda line: (line.entry.role == "control", -getattr(line.entry.score, "value", 0)))


def _ids_by_kind(section: Section) -> dict[str, dict[str, list[str]]]:
    """By kind, and then by the run's tag."""
    ids: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for place, line in enumerate(_by_interest(section)):
        answers, versus = line.entry.predicted.answers, line.against_dense
        start, keys = place % _STARTS * len(answers) // _STARTS, list(answers)
        keys = keys[start:] + keys[:start]
        outcomes = {key: kind for kind, same in line.entry.outcomes.items() for key in same}
        fitting: dict[str, list[str]] = defaultdict(list)
        for key in keys:
            answer = answers[key]
            unread = _UNREAD.get(answer.reading)
            fitting[unread or outcomes.get(key) or ("right" if answer.is_right else "wrong")].append(key)
        fitting["changed"] = [*versus.flipped, *versus.changed] if versus else []
        taken: set[str] = set()
        for kind in KINDS:
            if own := [key for key in dict.fromkeys(fitting[kind]) if key not in taken]:
                taken.update(own)
                if not line.is_repeat or kind in ("unparsed", "error"):
                    ids[kind][line.tag] = own
    return ids


def _queue(kind: str, ids_by_tag: Mapping[str, Sequence[str]]) -> Iterator[_Pick]:
    return _in_turn(map(partial(_Pick, kind, tag), ids) for tag, ids in ids_by_tag.items())


def _in_turn(queues: Iterable[Iterable[T]]) -> Iterator[T]:
    return (pick for pick in chain.from_iterable(zip_longest(*queues)) if pick is not None)


def _read(section: Section, line: Line, picks: Sequence[_Pick]) -> Iterator[tuple[str, Example]]:
    ids = {pick.item_id for pick in picks}
    rows = dense_rows = rows_of(line.entry.run, ids)
    dense: Arm | None = next(t.dense_arm_for(line.entry) for t in section.trade_offs if line.entry in t.entries)
    if dense is not None and dense.run is not line.entry.run:
        dense_rows = rows_of(dense.run, ids)
    for kind, _, key in picks:
        yield kind, Example(line, rows[key], dense is not None, dense_rows[key][dense.name] if dense else None)
