"""`table`: models by benchmarks, groups or metrics, as a paper prints them."""

from pathlib import Path

from vlmx import api
from vlmx.analysis.table.formats import caption_of, text_rows
from vlmx.cli.terminal import format_table, plain


def main(
    *,
    runs: tuple[Path, ...],
    output: Path | None,
    columns: str,
    metrics: tuple[str, ...] | None,
    labels: tuple[str, ...] | None,
    column_labels: tuple[str, ...] | None,
    intervals: bool,
) -> None:
    table = api.table(
        runs, output, columns=columns, metrics=metrics, labels=labels, column_labels=column_labels, intervals=intervals
    )
    headings, *rows = text_rows(table, intervals, "{}*")
    print(format_table(headings, rows), end="\n\n")
    print("\n".join(map(plain, caption_of(table, intervals, best="*"))))
    if labels is not None:  # they go by order, and a slip in it would give one model's scores to another
        print("\n" + format_table(["Label", "Given to"], list(zip(table.models, table.unlabelled, strict=True))))
    if output is not None:
        print(f"\nWrote {plain(output)}")
