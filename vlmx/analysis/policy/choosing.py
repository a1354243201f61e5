"""Choosing one planner policy from a dev sweep, by a rule that is printed with the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vlmx.analysis.answers import FAILED, is_imported
from vlmx.analysis.comparison import compare_arms
from vlmx.analysis.entries import Entry
from vlmx.analysis.policy.front import ROUNDING, Policy, TradeOff, trade_off
from vlmx.analysis.wording import difference_text, verdict_text
from vlmx.core.checks import require_range
from vlmx.core.errors import UsageError
from vlmx.runs.folder.identity import describe_differences, differences


@dataclass(frozen=True)
class Rule:
    tolerance: float = 0.0
    max_fresh_frames: float | None = None

    def __post_init__(self) -> None:
        require_range("tolerance", self.tolerance, 0, 1)
        if self.max_fresh_frames is not None:
            require_range("max_fresh_frames", self.max_fresh_frames, 1)

    def __str__(self) -> str:
        budget = "" if self.max_fresh_frames is None else f" up to {self.max_fresh_frames:g} fresh frames"
        pick = f"the fewest fresh frames within {self.tolerance:g} of the best score"
        return (
            f"On the Pareto front of score against effective fresh frames{budget}, pass over the policies that a dense "
            f"baseline dominates, unless that is all of them. Take {pick if self.tolerance else 'the best score'}. "
            "A tie goes to the run given first."
        )


@dataclass(frozen=True, kw_only=True)
class Choice:
    rule: Rule
    winner: Policy
    trade_off: TradeOff
    set_aside: tuple[tuple[Entry, str], ...]
    """With the reason."""
    notes: tuple[str, ...]


def choose_policy(entries: Sequence[Entry], rule: Rule) -> Choice:
    for entry in entries:
        if entry.is_holdout:
            raise UsageError(
                f"{entry.run.path} ran on a holdout, and choosing on it would tune on the test. "
                "Give only runs of the dev manifest."
            )
    reasons = {entry: reason for entry in entries if (reason := _unfit(entry))}
    candidates = [entry for entry in entries if entry.role == "policy" and entry not in reasons]
    if not candidates:
        found = "; ".join(dict.fromkeys(reasons.get(entry, "a dense baseline") for entry in entries))
        raise UsageError(
            f"No run is a policy to choose from ({found}). "
            "Give a finished sweep of planner settings, such as experiment=refresh_sweep."
        )
    for entry in entries:
        if entry not in reasons and (difference := _difference(candidates[0], entry)):
            if entry.role == "policy":
                raise UsageError(
                    f"{candidates[0].run.path} and {entry.run.path} cannot be ranked together: they differ in "
                    f"{difference}. Give runs of the same items, model and protocol."
                )
            reasons[entry] = f"a dense baseline that differs in {difference}"
    trade = trade_off([entry for entry in entries if entry not in reasons])
    winner = _winner(trade, rule)
    return Choice(
        rule=rule, winner=winner, trade_off=trade, set_aside=tuple(reasons.items()), notes=tuple(_notes(trade, winner))
    )


def _unfit(entry: Entry) -> str | None:
    if is_imported(entry.run):
        return "imported, so its model and plans are unknown"
    if entry.role in ("control", "identity"):
        return f"a control ({entry.control if entry.role == 'control' else 'identity'})"
    if entry.run.summary["stopped_early"]:
        return "stopped early, so it must be resumed first"
    return "it has no score, or records no frames" if entry.score is None or entry.fresh_frames is None else None


def _difference(first: Entry, other: Entry) -> str | None:
    if first.items != other.items:
        return f"their items ({first.coverage}; {other.coverage})"
    if settings := differences(first.protocol, other.protocol):
        return describe_differences(settings)
    for key, answer in first.predicted.answers.items():
        given, others = answer.given, other.predicted.answers[key].given
        if given.has_other_footage(others):
            return f"their footage, as for item {key}"
        if given.frames == others.frames and given.has_other_prompt(others):  # a prompt may tell of the frames
            return f"their prompts, as for item {key}"
    if _failed_ids(first) != _failed_ids(other):
        return "which items ended in an error, which resuming them may mend"
    return None


def _failed_ids(entry: Entry) -> set[str]:
    return {key for key, answer in entry.predicted.answers.items() if answer.reading == FAILED}


def _winner(trade: TradeOff, rule: Rule) -> Policy:
    budget = rule.max_fresh_frames
    affordable = [p for p in trade.front if budget is None or p.point.fresh_frames <= budget + ROUNDING]
    if not affordable:
        raise UsageError(
            f"No policy is within max_fresh_frames={budget:g}: the cheapest needs "
            f"{trade.front[0].point.fresh_frames:.3f}. Raise it, or sweep policies that reuse more."
        )
    eligible = [policy for policy in affordable if policy.dominated_by is None] or affordable
    needed = max(policy.point.score.value for policy in eligible) - rule.tolerance - ROUNDING
    return next(policy for policy in eligible if policy.point.score.value >= needed)


def _notes(trade: TradeOff, winner: Policy) -> Iterator[str]:
    point, entry = winner.point, winner.point.entry
    if baseline := winner.dominated_by:
        yield (
            f"Dense at {baseline.entry.sampling} scores at least as much on no more frames, and no "
            "eligible policy escapes that. This sweep gives no reason to prefer reuse to fewer frames."
        )
    elif not any(dense.fresh_frames <= point.fresh_frames + ROUNDING for dense in trade.dense):
        yield "No dense baseline is as cheap as the winner. Add a run of experiment=dense_baselines to test it."
    if entry.chance is not None and point.score.low <= entry.chance:
        yield f"The winner's interval does not rise above chance ({entry.chance:.3f})."
    others = [policy.point for policy in trade.policies if policy is not winner]
    rival = max(others, key=lambda other: other.score.value, default=None)
    references = {f"dense at {entry.sampling}": trade.dense_arm_for(entry)}
    if rival is not None:
        references[f"the best other policy ({rival.entry.run.record.name})"] = rival.arm
    for label, arm in references.items():
        if arm is not None:
            comparison = compare_arms(arm, point.arm)
            yield f"Against {label}: {difference_text(comparison)}, {verdict_text(comparison)}."
    for policy in trade.policies:
        if any(twin.score != policy.point.score for twin in policy.equivalents):
            name = policy.point.entry.run.record.name
            yield f"Runs with the plans of {name} scored differently, so the model is not deterministic here."
    if others:
        yield f"The best of {len(trade.policies)} looks better on these items than it is. Publish the holdout's score."
