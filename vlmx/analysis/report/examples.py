"""The items that a report shows one by one: flipped answers and grounding timelines."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from vlmx.analysis.answers import Arm
from vlmx.analysis.entries import Entry
from vlmx.analysis.policy.front import grouped
from vlmx.analysis.report.sections import Line, Section
from vlmx.core.records import Row

_Pick = tuple[Line, str]


@dataclass(frozen=True)
class Example:
    line: Line
    row: Row
    dense_reply: Row | None = None


@dataclass(frozen=True)
class Examples:
    shown: Sequence[Example]
    total: int


def flipped_examples(section: Section, limit: int) -> Examples:
    """Answers that differ from dense. Those that became right or wrong come first, and policies before controls."""
    compared = [(line, line.against_dense) for line in section.lines.values() if line.against_dense]
    rounds: dict[tuple[bool, bool], list[list[_Pick]]] = defaultdict(list)
    for line, versus in compared:
        if not line.is_repeat:
            is_control, flipped = line.entry.role == "control", set(versus.flipped)
            rounds[False, is_control].append([(line, key) for key in versus.flipped])
            rounds[True, is_control].append([(line, key) for key in versus.changed if key not in flipped])
    picks = [pick for rank in sorted(rounds) for pick in _in_turn(rounds[rank])]
    arms: dict[Entry, Arm | None] = {e: trade.dense_arm_for(e) for trade in section.trade_offs for e in trade.entries}
    shown = []
    for same_run in grouped(picks[:limit], lambda pick: pick[0].tag):
        line, ids = same_run[0][0], [key for _, key in same_run]
        rows, dense = _rows(line.entry.predicted, ids), arms[line.entry]
        if dense is not None:
            dense_rows = rows if dense.run is line.entry.run else _rows(dense, ids)
            shown += [Example(line, rows[key], dense_rows[key][dense.name]) for key in ids]
    return Examples(shown, len(picks))


def grounding_examples(section: Section, limit: int) -> Examples:
    """Drawn in turn from each run and each kind of outcome."""
    lines = section.lines.values()
    picks = _in_turn([(line, key) for key in ids] for line in lines for ids in line.entry.outcomes.values())
    shown = []
    for same_run in grouped(islice(picks, limit), lambda pick: pick[0].tag):
        line = same_run[0][0]
        shown += [Example(line, row) for row in _rows(line.entry.predicted, [key for _, key in same_run]).values()]
    return Examples(shown, len(picks))


def _in_turn(queues: Iterable[Sequence[_Pick]]) -> list[_Pick]:
    return [pick for pick in chain.from_iterable(zip_longest(*queues)) if pick is not None]


def _rows(arm: Arm, item_ids: Sequence[str]) -> dict[str, Row]:
    wanted = set(item_ids)
    return {row["item_id"]: row for row in islice((r for r in arm.run.rows() if r["item_id"] in wanted), len(wanted))}
