"""Write a comparison's tables as Markdown, LaTeX, CSV and JSON."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedcausal_app.comparison.summary import (
    ALL,
    COSTS,
    METRICS,
    SPANS,
    Key,
    RowSummary,
    TableSummary,
)
from fedcausal_app.experiment.tables import as_markdown
from fedcausal_app.names import name_key, printable
from fedcausal_app.storage import as_text, atomic, write_json

Grid = list[list[str]]  # the first row is the header

_HEADINGS = dict(
    zip(
        (*METRICS, *SPANS, *COSTS),
        (
            *("Accuracy", "Balanced", "Macro-F1", "AUC"),
            *("ID average", "ID worst", "OOD average", "OOD worst", "Seconds", "MB"),
        ),
        strict=True,
    )
)
_LATEX = {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "±": r"$\pm$", "α": r"$\alpha$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}
_LEGEND = "Percent, as mean ± standard deviation over seeds. Seconds and MB are one run's."


def write_tables(folder: Path, tables: Sequence[TableSummary]) -> None:
    # First, since it marks the tables as ours to replace.
    write_json(folder / "comparison.json", {"tables": [_as_json(table) for table in tables]})
    for name, write in (("table.md", _markdown), ("table.tex", _latex), ("table.csv", _csv)):
        with atomic(folder / name, durable=False) as scratch:
            scratch.write_text(write(tables), encoding="utf-8", errors="backslashreplace")


def grids(table: TableSummary) -> list[Grid]:
    """Accuracy on each test, and then the summary."""
    overall = _grid(table, {(ALL, name): heading for name, heading in _HEADINGS.items()})
    if any(row.chosen for row in table.rows):
        for line, cell in zip(overall, ["Chosen", *map(_chosen, table.rows)], strict=True):
            line.append(cell)
    by_test = {(test, "accuracy"): test for test in table.tests}
    return [_grid(table, by_test), overall] if by_test else [overall]


def notes(table: TableSummary) -> Iterator[str]:
    for row in table.rows:
        for folder, why in row.failures.items():
            yield f"{row.label} failed in runs/{folder}: {why}"
        if row.waiting:
            yield f"{row.label} has runs to go."
    if any(row.label.startswith("fedsdr") for row in table.rows):
        yield "fedsdr is a reconstruction: its authors' code is not public."
    yield from table.warnings


def _published(row: RowSummary, key: Key) -> float | None:
    """Copies of a dataset spell its domains in different ways."""
    wanted = name_key(key[0]), key[1]
    return next(
        (v for (test, m), v in row.published.items() if (name_key(test), m) == wanted), None
    )


def _grid(table: TableSummary, headings: dict[Key, str]) -> Grid:
    columns = [["Method", *(row.label for row in table.rows)]]
    for key, heading in headings.items():
        if key == (ALL, "accuracy") or any(key in row.figures for row in table.rows):
            columns.append([heading, *(_cell(row, key) for row in table.rows)])
        published = [_published(row, key) for row in table.rows]
        if any(value is not None for value in published):
            cells = ("" if value is None else f"{100 * value:.2f}" for value in published)
            columns.append([f"{heading}, published", *cells])
    return [list(line) for line in zip(*columns, strict=True)]


def _cell(row: RowSummary, key: Key) -> str:
    if key not in row.figures:
        return "-" if row.status == "done" else row.status
    mean, std, seeds = row.figures[key]
    if key[1] in COSTS:
        return f"{mean:,.{0 if mean >= 100 else 1}f}"
    text = f"{100 * mean:.1f}" + ("" if std is None else f" ± {100 * std:.1f}")
    return text if seeds == row.seeds else f"{text} ({row.seeds - seeds} {row.status})"


def _chosen(row: RowSummary) -> str:
    if len(set(row.chosen.values())) <= 1:
        return next(iter(row.chosen.values()), "")
    return "; ".join(f"{holdout}: {point}" for holdout, point in row.chosen.items())


def _markdown(tables: Sequence[TableSummary]) -> str:
    blocks = [_LEGEND]
    for table in tables:
        blocks.append(f"## {as_markdown(table.title)}")
        for grid in grids(table):
            lines = [f"| {' | '.join(map(as_markdown, line))} |" for line in grid]
            lines.insert(1, "|---" + "|--:" * (len(grid[0]) - 1) + "|")
            blocks.append("\n".join(lines))
        blocks.append("\n".join(f"- {as_markdown(note)}" for note in notes(table)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _latex(tables: Sequence[TableSummary]) -> str:
    def text(cell: str) -> str:
        return "".join(_LATEX.get(character, character) for character in printable(cell))

    lines = [f"% {_LEGEND}", r"% Needs \usepackage{booktabs}."]
    for table in tables:
        lines += ["", *(f"% {printable(note)}" for note in notes(table))]
        for grid in grids(table):
            header, *rows = (" & ".join(map(text, line)) + r" \\" for line in grid)
            lines += [r"\begin{table}", r"\centering", rf"\caption{{{text(table.title)}}}"]
            lines += [rf"\begin{{tabular}}{{l{'r' * (len(grid[0]) - 1)}}}", r"\toprule", header]
            lines += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _records(table: TableSummary) -> Iterator[dict[str, Any]]:
    """A record for each row and test, with fractions."""
    for row in table.rows:
        for test in (*table.tests, ALL):
            seeds = [figure.seeds for key, figure in row.figures.items() if key[0] == test]
            record: dict[str, Any] = {"table": table.title, "method": row.label, "test": test}
            record |= {"status": row.status, "seeds": max(seeds, default=0)}
            for name in _HEADINGS:
                figure = row.figures.get((test, name))
                record |= {name: figure and figure.mean, f"{name}_std": figure and figure.std}
            for name in ("accuracy", *SPANS):
                record[f"published_{name}"] = _published(row, (test, name))
            yield record | {"chosen": _chosen(row)}


def _csv(tables: Sequence[TableSummary]) -> str:
    def cell(value: object) -> object:
        if isinstance(value, float):
            return f"{value:.6f}"
        return as_text(value) if isinstance(value, str) else value

    records, file = [record for table in tables for record in _records(table)], io.StringIO()
    lines = [records[0], *(map(cell, record.values()) for record in records)]
    csv.writer(file, lineterminator="\n").writerows(lines)
    return file.getvalue()


def _as_json(table: TableSummary) -> dict[str, Any]:
    return {
        "title": table.title,
        "records": list(_records(table)),
        "grids": grids(table),
        "runs": {row.label: row.runs for row in table.rows},
        "notes": list(notes(table)),
    }
