"""`rescore`: score runs again from their raw replies."""

from pathlib import Path

from vlmx.cli.results import scores_table
from vlmx.cli.terminal import plain
from vlmx.runs.folder.files import Run
from vlmx.runs.folder.finding import find_runs
from vlmx.runs.tools.rescore import rescore

_IMPORTS = Path("outputs/imported")


def main(*, runs: tuple[Path, ...], output_dir: Path | None) -> None:
    found = find_runs(runs)

    def destination(run: Run) -> Path:
        if output_dir is not None:
            return (
                output_dir if len(found) == 1 else output_dir / (run.path.stem if run.path.is_file() else run.path.name)
            )
        return _IMPORTS / run.path.stem if run.path.is_file() else run.path

    rescored = [rescore(run, destination(run)) for run in found]
    print(scores_table([run for run, _ in rescored]), end="\n\n")
    for run, changed in rescored:
        print(f"{plain(run.path)}: {changed} of {run.summary['n_items']} rows changed.")
