"""From the paths that a user typed to runs."""

from collections.abc import Iterable
from pathlib import Path

from vlmx.core.errors import UsageError
from vlmx.runs.folder.files import RECORD, RESULTS, SUMMARY, Run, load_run
from vlmx.runs.folder.sweep import cell_folders
from vlmx.runs.folder.vlmaxxing import load_vlmaxxing


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """Each path is a run folder, a folder of them such as a sweep's, or a result file of VLMaxxing's."""
    runs = [run for path in paths for run in _runs_at(path)]
    if not runs:
        raise UsageError("No run was given. Name run or sweep folders, as in runs=[outputs/first,outputs/second].")
    return runs


def _runs_at(path: Path) -> list[Run]:
    if path.name in (RESULTS, SUMMARY) and (path.parent / RECORD).is_file():
        path = path.parent
    if path.is_file():
        return [load_vlmaxxing(path)]
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give the folder that a run or a sweep printed.")
    cells = [] if (path / RECORD).is_file() else cell_folders(path)
    return [load_run(folder) for folder in cells or [path]]
