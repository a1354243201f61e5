"""What a set of runs found, in words: the best run, its score, and whether it can be told from dense."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from vlmx.analysis.comparison import Comparison, compare_arms
from vlmx.analysis.entries import Score
from vlmx.analysis.policy.front import ROUNDING
from vlmx.analysis.report.models import is_hybrid, is_retriever
from vlmx.analysis.report.names import tag_ranges
from vlmx.analysis.report.sections import Line, Section

_VERDICTS = {"better": "is better than", "worse": "is worse than", "cannot tell": "cannot be told from"}
_CHECKS = {"control": "controls", "identity": "identity runs"}


@dataclass(frozen=True)
class Finding:
    sentence: str
    remarks: Sequence[str] = ()
    """What the sentence must not be read without."""


def find(section: Section, names: Mapping[str, str]) -> Finding:
    """`names` are by tag. Controls and identity runs check a result and are not one, so they are never best."""
    scores = {line.tag: line.entry.score for line in section.lines.values() if line.entry.score}
    scored = [line for line in section.lines.values() if line.tag in scores]
    rivals = [line for line in scored if line.entry.role not in _CHECKS]
    # Among equals a policy comes first, since it has a dense to be set against; then the section's order, by cost.
    rivals.sort(key=lambda line: (-round(scores[line.tag].value / ROUNDING), line.entry.role != "policy"))
    words = _Words(section, names, scores)
    if not scored:
        return Finding("No run has a score yet, so none is best.")
    if not rivals:
        alone = f"{words.named(scored[0])} scores {words.score(scored[0])}."
        return Finding(
            "There are only controls or identity runs here, so no run is best.", [alone] * (len(scored) == 1)
        )
    best, *others = rivals
    tied = [line for line in others if scores[line.tag].value >= scores[best.tag].value - ROUNDING]
    roles = {line.entry.role for line in scored}
    checks = " and ".join(name for role, name in _CHECKS.items() if role in roles)
    among = f"{len(rivals)} runs" + f" ({checks} aside)" * bool(checks)
    if tied:
        rank = f"ties with {tag_ranges(line.tag for line in tied)} for the highest score of {among}"
    else:
        rank = f"scores highest of {among}" if others else "is the only run" + f" ({checks} aside)" * bool(checks)
    policy = next((line for line in rivals if line.entry.role == "policy"), None)
    remarks = []
    if policy and policy is not best:
        remarks.append(f"The best policy, {words.named(policy)}, has {words.score(policy)}, and {words.dense(policy)}.")
    elif not policy and others:
        comparison = compare_arms(others[0].entry.predicted, best.entry.predicted)
        remarks.append(f"It {_verdict(comparison, f'the next run, {words.named(others[0])}')}.")
    if others:
        remarks.append(
            f"The best of {len(rivals)} is flattered by selection, and no interval here allows for that: "
            "confirm it on other items."
        )
    controls = (line.tag for line in scored if line.entry.role == "control")
    if as_good := [tag for tag in controls if scores[tag].value >= scores[best.tag].value - ROUNDING]:
        remarks.append(f"A control scores as much or more: {tag_ranges(as_good)}.")
    sentence = f"{words.named(best)} {rank}, with {words.score(best)}, and {words.dense(best)}."
    return Finding(sentence, [*_faults(best, others), *remarks])


@dataclass(frozen=True)
class _Words:
    section: Section
    names: Mapping[str, str]
    scores: Mapping[str, Score]

    def named(self, line: Line) -> str:
        return f"{line.tag} ({self.names[line.tag]})"

    def score(self, line: Line) -> str:
        score, (metric, _, average) = self.scores[line.tag], self.section.metric_name.partition(", ")
        interval = f"95% interval {100 * score.low:.1f} to {100 * score.high:.1f}"
        return f"{metric[0].lower()}{metric[1:]} {score.value:.1%} ({'; '.join(filter(None, [average, interval]))})"

    def dense(self, line: Line) -> str:
        if is_retriever(line.entry) or is_hybrid(line.entry):
            return f"is a {'hybrid' if is_hybrid(line.entry) else 'retriever'}, which has no dense arm"
        if line.against_dense is None:
            is_dense = line.entry.role == "dense"
            return "is itself dense" if is_dense else "has no dense run on the same frames to be compared with"
        trade = next(trade for trade in self.section.trade_offs if line.entry in trade.entries)
        whose = "its own model's " * (len(self.section.trade_offs) > 1)
        return _verdict(line.against_dense, f"{whose}dense at {trade.dense_sampling_for(line.entry)}")


def _verdict(comparison: Comparison, other: str) -> str:
    low, high = comparison.interval
    errors = f" with {comparison.first.n_errors} error(s) scored 0" * bool(comparison.first.n_errors)
    return (
        f"{_VERDICTS[comparison.verdict]} {other}, which scores {comparison.first.score:.1%}{errors}: "
        f"{100 * comparison.difference:+.1f} points (paired 95% interval {100 * low:+.1f} to {100 * high:+.1f})"
    )


def _faults(best: Line, others: Sequence[Line]) -> Iterator[str]:
    summary = best.entry.run.summary
    if summary["stopped_early"]:
        yield f"{best.tag} stopped early, at {summary['n_items']} of {summary['n_planned']} items."
    if summary["n_errors"]:
        yield f"{best.tag} has {summary['n_errors']} error(s) in {summary['n_items']} items, scored 0."
    if failing := [line.tag for line in others if line.entry.run.summary["n_errors"]]:
        yield f"Errors, scored 0, may hold back {tag_ranges(failing)}."
