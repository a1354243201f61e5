"""A table as CSV, Markdown or LaTeX."""

from collections.abc import Callable, Iterator
from pathlib import Path

from vlmx.analysis.escaping import csv_lines, latex_heading, latex_label, latex_name, latex_stack, markdown_text
from vlmx.analysis.table.cells import Value
from vlmx.analysis.table.columns import Column
from vlmx.analysis.table.notes import ERROR_MARK, SUBSET_MARK
from vlmx.analysis.table.table import Table
from vlmx.core.errors import UsageError

_Writer = Callable[[Table, str, bool], str]
"""Takes the table, its name, and whether to show intervals."""
_ROWS_A_FLOAT, _COLUMNS_A_FLOAT = 16, 6
_NAME_LENGTH = 20


def writer_for(path: Path) -> _Writer:
    writer = {".csv": _csv, ".md": _markdown, ".tex": _latex}.get(path.suffix.lower())
    if writer is None or path.is_dir():
        raise UsageError(f"output={path} names no format. Give a file that ends in .csv, .md or .tex.")
    return writer


def caption_of(table: Table, intervals: bool, best: str = "Bold") -> list[str]:
    """Sentences: what the numbers are, and then the notes."""
    method = ["Scores are in percent."] * any(column.is_share for column in table.cells)
    if scores := [cells for column, cells in table.cells.items() if column.is_score]:
        method += ["Brackets hold 95% intervals, over videos or pairs."] * intervals
        if any(cell.is_best for cells in scores for cell in cells.values()):
            method.append(f"{best}: better than every other row of its column by the paired 95% interval.")
        elif any(len(cells) > 1 for cells in scores):
            method.append("No row is shown to be the best by a paired 95% interval.")
    return [" ".join([table.subject, *method]), *table.notes]


def text_rows(table: Table, intervals: bool, bold: str, escape: Callable[[str], str] = str) -> Iterator[list[str]]:
    """The headings, then each row. `bold` is a format for a best value."""
    yield ["Run", *(escape(column.heading) for column in table.cells)]
    for row in table.models:
        cells = (_parts(column, cells.get(row), intervals, bold) for column, cells in table.cells.items())
        yield [escape(row), *(" ".join(filter(None, parts)) for parts in cells)]


def _parts(column: Column, cell: Value | None, intervals: bool, bold: str) -> tuple[str, str]:
    """The value with its marks, and the interval."""
    if cell is None:
        return "-", ""
    if column.is_share:
        value = f"{100 * cell.value:.1f}"
    else:
        value = f"{cell.value:.0f}" if abs(cell.value) >= 100 else f"{cell.value:.3g}"
    marks = SUBSET_MARK * cell.is_subset + ERROR_MARK * bool(cell.n_errors)
    interval = "[{:.1f}, {:.1f}]".format(*(100 * end for end in cell.interval)) if cell.interval and intervals else ""
    return (bold.format(value) if cell.is_best else value) + marks, interval


def _csv(table: Table, _name: str, _intervals: bool) -> str:
    records = table.records()
    return csv_lines([list(records[0]), *(record.values() for record in records)])


def _markdown(table: Table, _name: str, intervals: bool) -> str:
    headings, *rows = text_rows(table, intervals, "**{}**", markdown_text)
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, [":--", *["--:"] * len(table.cells)], *rows)]
    return "\n\n".join(["\n".join(lines), *map(markdown_text, caption_of(table, intervals))]) + "\n"


def _latex(table: Table, name: str, intervals: bool) -> str:
    """A float cannot break across pages, so a long or wide table becomes several."""
    rows, columns = list(table.models), list(table.cells)
    parts = -(-len(columns) // _COLUMNS_A_FLOAT)
    across = -(-len(columns) // parts)
    caption, lines = latex_name(" ".join(caption_of(table, intervals))), [r"% Needs \usepackage{booktabs}."]
    end = r" \\" + r"\addlinespace[2pt]" * intervals
    corners = [(top, left) for top in range(0, len(rows), _ROWS_A_FLOAT) for left in range(0, len(columns), across)]
    for part, (top, left) in enumerate(corners, start=1):
        shown = columns[left : left + across]
        width = min(0.5, 0.97 - 0.118 * across)
        first = "l" if max(map(len, rows)) <= _NAME_LENGTH else rf"p{{{width:.2f}\linewidth}}"
        headings = (latex_heading(column.heading) for column in shown)
        lines += [
            r"\begin{table}\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{caption if part == 1 else 'Continued.'}}}",
            latex_label(name, part),
            rf"\begin{{tabular}}{{{first}{'r' * len(shown)}}}",
            *(r"\toprule", " & ".join(["Run", *headings]) + r" \\", r"\midrule"),
        ]
        for row in rows[top : top + _ROWS_A_FLOAT]:
            cells = (_parts(column, table.cells[column].get(row), intervals, r"\textbf{{{}}}") for column in shown)
            texts = (latex_stack([value, rf"{{\tiny {ends}}}"], "t") if ends else value for value, ends in cells)
            lines.append(" & ".join([r"\raggedright " * (first != "l") + latex_name(row, width), *texts]) + end)
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines).replace(SUBSET_MARK, r"$^\dagger$").replace(ERROR_MARK, r"$^\ddagger$") + "\n"
