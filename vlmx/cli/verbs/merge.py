"""`merge`: join shards into one run."""

from pathlib import Path

from vlmx.cli.results import scores_table
from vlmx.cli.terminal import command, plain
from vlmx.runs.folder.finding import find_runs
from vlmx.runs.tools.merge import merge


def main(*, runs: tuple[Path, ...], output_dir: Path) -> int:
    merged = merge(find_runs(runs), output_dir)
    for note in merged.record.notes:
        print(f"Note: {plain(note)}")
    print(f"{scores_table([merged])}\n\nResults: {plain(output_dir)}\nNext:\n  {command('log', f'runs={output_dir}')}")
    return int(merged.summary["n_errors"] > 0)
