"""`report`: write the HTML report, and attach it to the sweep's MLflow parent."""

from pathlib import Path

from vlmx import api
from vlmx.cli.terminal import plain
from vlmx.tracking.mlflow_logger import MlflowLogger


def main(
    *,
    runs: tuple[Path, ...],
    output_dir: Path | None,
    max_examples: int,
    thumbnail_budget_s: float,
    logger: MlflowLogger | dict[str, str | None] | None,
) -> None:
    if isinstance(logger, MlflowLogger):
        logger = {"tracking_uri": logger.tracking_uri, "experiment": logger.experiment}
    report = api.report(
        runs,
        output_dir,
        max_examples=max_examples,
        thumbnail_budget_s=thumbnail_budget_s,
        logger=False if logger is None else logger,
    )
    for note in report.notes:
        print(f"Note: {plain(note)}")
    print(f"Report: {plain(report.files[0])}\nBeside it: {', '.join(path.name for path in report.files[1:])}")
    for place in report.attached:
        print(f"Attached to {plain(place)}")
