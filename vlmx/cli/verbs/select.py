"""`select`: choose a planner policy from a dev sweep, and write it as a config for the holdout."""

import re
from pathlib import Path

from vlmx.analysis.entries import read_entries
from vlmx.analysis.policy.choosing import Choice, Rule, choose_policy
from vlmx.analysis.policy.front import Point, Policy
from vlmx.analysis.policy.policy_file import write_policy
from vlmx.cli.arguments import KEYWORDS
from vlmx.cli.terminal import command, format_table, plain
from vlmx.cli.verbs.holdout_command import UNKNOWN_HOLDOUT, holdout_overrides, shipped_options
from vlmx.core.errors import UsageError
from vlmx.runs.folder.finding import find_runs


def main(
    *,
    runs: tuple[Path, ...],
    tolerance: float,
    max_fresh_frames: float | None,
    name: str,
    output_dir: Path | None,
    overwrite: bool,
) -> None:
    rule = Rule(tolerance, max_fresh_frames)
    if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) or name.lower() in KEYWORDS:
        raise UsageError(f"name={name} cannot name a config. Start with a letter, then use letters, digits, _ and -.")
    if name.lower() in shipped_options("planner"):
        raise UsageError(f"planner={name} ships with vlmx, and would be loaded instead of yours. Give another name.")
    choice = choose_policy(read_entries(find_runs(runs)), rule)
    folder = output_dir or (runs[0] if runs[0].is_dir() else runs[0].parent) / "conf"
    path = folder / "planner" / f"{name}.yaml"
    write_policy(choice, path, overwrite=overwrite)
    _print_choice(choice)
    overrides = holdout_overrides(choice.winner.point.entry.run)
    print(f"\nWrote {plain(path)}\nRun it once on the holdout:")
    print(f"  {plain(command('--config-dir', folder, f'planner={name}', *overrides))}")
    if f"manifest={UNKNOWN_HOLDOUT}" in overrides:
        print(f"Put your holdout manifest in place of {UNKNOWN_HOLDOUT}. `vlmx manifest` makes one.")


def _print_choice(choice: Choice) -> None:
    entry = choice.winner.point.entry
    rows = [_row(p.point.entry.run.record.name, p.point, _standing(p, choice)) for p in choice.trade_off.policies]
    rows += [_row(f"dense, {p.entry.sampling}", p, "baseline") for p in choice.trade_off.dense]
    print(f"Rule: {choice.rule}\nItems: {plain(entry.run.record.benchmark.name)}, {entry.coverage}\n")
    print(format_table(["run", "fresh frames", f"{entry.run.record.benchmark.headline} (95%)", ""], rows), end="\n\n")
    for policy in choice.trade_off.policies:
        if twins := "; ".join(twin.run.record.name for twin in policy.equivalents):
            print(plain(f"Same plans as {policy.point.entry.run.record.name}: {twins}"))
    for other, reason in choice.set_aside:
        print(plain(f"Set aside {other.run.record.name}: {reason}."))
    print(f"Winner: {plain(entry.run.record.name)} ({plain(entry.run.path)})")
    for note in choice.notes:
        print(f"  {plain(note)}")


def _row(name: str, point: Point, standing: str) -> list[str]:
    score = point.score
    return [name, f"{point.fresh_frames:.2f}", f"{score.value:.3f} ({score.low:.2f}-{score.high:.2f})", standing]


def _standing(policy: Policy, choice: Choice) -> str:
    marks = ["WINNER"] * (policy is choice.winner) + ["front"] * policy.is_on_front
    if policy.dominated_by is not None:
        marks.append(f"dominated by dense at {policy.dominated_by.entry.sampling}")
    return ", ".join(marks)
