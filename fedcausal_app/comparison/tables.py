"""Write a comparison's tables as Markdown, LaTeX, CSV and JSON."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedcausal_app.common.names import name_key, printable
from fedcausal_app.comparison.summary import COSTS, METRICS, SPANS, Key, RowSummary, TableSummary
from fedcausal_app.evaluation.headline import TITLES
from fedcausal_app.evaluation.tables import ALL, as_markdown, markdown_table
from fedcausal_app.stored.files import as_text, atomic, write_json

Grid = list[list[str]]  # the first row is the header

_HEADINGS = METRICS | SPANS | COSTS
_LATEX = {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "±": r"$\pm$", "α": r"$\alpha$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}
_LEGEND = (
    "Percent, as mean ± standard deviation over seeds. In brackets are 95% intervals, from "
    "resampling the images or patients and the seeds. Seconds and MB are one run's."
)


def write_tables(folder: Path, tables: Sequence[TableSummary], adopted: Mapping[str, Any]) -> None:
    """Write `comparison.json`, `table.md`, `table.tex` and `table.csv` into `folder`."""
    # The JSON comes first, since it marks the other files as ours to replace.
    content = {"adopted": adopted, "tables": [_as_json(table) for table in tables]}
    write_json(folder / "comparison.json", content)
    for name, write in (("table.md", _markdown), ("table.tex", _latex), ("table.csv", _csv)):
        with atomic(folder / name, durable=False) as scratch:
            scratch.write_text(write(tables), encoding="utf-8", errors="backslashreplace")


def grids(table: TableSummary) -> dict[str, Grid]:
    """The table's grids of text, by title: scores by test, a summary, intervals and gains."""
    by_name = {}
    metrics = [table.metric]
    if any(row.published for row in table.rows):  # papers give plain accuracies
        metrics.append("accuracy")
    for metric in metrics:
        if by_test := {(test, metric): test for test in table.tests}:
            by_name[f"{TITLES[metric].lower()} by test"] = _grid(table, by_test)
    overall = _grid(table, {(ALL, name): _HEADINGS[name] for name in [table.metric, *_HEADINGS]})
    if any(row.chosen for row in table.rows):
        for line, cell in zip(overall, ["Chosen", *map(_chosen, table.rows)], strict=True):
            line.append(cell)
    by_name["summary"] = overall
    if table.intervals:
        by_name["95% intervals"] = _intervals(table)
    if table.gains:
        by_name["was federating worth it?"] = _gains(table)
    return {f"{table.title}: {name}": grid for name, grid in by_name.items()}


def _estimate(interval: Mapping[str, float], sign: str = "") -> str:
    value, low, high = (f"{100 * interval[key]:{sign}.1f}" for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def _intervals(table: TableSummary) -> Grid:
    is_ood = any((ALL, "ood_average") in row.figures for row in table.rows)
    grid = [["Method", f"{TITLES[table.metric]}{', OOD' if is_ood else ''}", "Against pooled"]]
    for interval in table.intervals:
        gap = interval["against_pooled"]
        grid.append([interval["method"], _estimate(interval), _estimate(gap, "+") if gap else "-"])
    has_pooled = any(interval["against_pooled"] for interval in table.intervals)
    return grid if has_pooled else [line[:-1] for line in grid]


def _gains(table: TableSummary) -> Grid:
    headings = {"own": "Own images", "unseen": "Unseen sites"}
    headings = {
        k: v for k, v in headings.items() if any(gain["images"] == k for gain in table.gains)
    }
    grid = [["Method", "Site"]]
    for heading in headings.values():
        grid[0] += [f"{heading}: alone", "together", "gain"]
    gains = {(gain["method"], gain["site"], gain["images"]): gain for gain in table.gains}
    for method, site in dict.fromkeys(key[:2] for key in gains):
        grid.append([method, site])
        for images in headings:
            if gain := gains.get((method, site, images)):
                scores = [f"{100 * gain[key]:.1f}" for key in ("alone", "together")]
                grid[-1] += [*scores, _estimate(gain["gain"], "+")]
            else:
                grid[-1] += ["-"] * 3
    return grid


def notes(table: TableSummary) -> Iterator[str]:
    """The sentences below a table: failed and unfinished runs, and warnings."""
    for row in table.rows:
        for folder, why in row.failures.items():
            yield f"{row.label} failed in runs/{folder}: {why}"
        if row.waiting:
            yield f"{row.label} has runs to go."
    yield from table.warnings


def _published(row: RowSummary, key: Key) -> float | None:
    """A paper's figure. Copies of a dataset spell its domains in different ways."""
    figures = {(name_key(test), metric): figure for (test, metric), figure in row.published.items()}
    return figures.get((name_key(key[0]), key[1]))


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
        for title, grid in grids(table).items():
            blocks += [f"## {as_markdown(title)}", markdown_table(grid)]
        blocks.append("\n".join(f"- {as_markdown(note)}" for note in notes(table)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _latex(tables: Sequence[TableSummary]) -> str:
    def text(cell: str) -> str:
        return "".join(_LATEX.get(character, character) for character in printable(cell))

    lines = [f"% {_LEGEND}", r"% Needs \usepackage{booktabs}."]
    for table in tables:
        lines += ["", *(f"% {printable(note)}" for note in notes(table))]
        for title, grid in grids(table).items():
            header, *rows = (" & ".join(map(text, line)) + r" \\" for line in grid)
            lines += [r"\begin{table}", r"\centering", rf"\caption{{{text(title)}}}"]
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

    records = [record for table in tables for record in _records(table)]
    file = io.StringIO()
    lines = [records[0], *(map(cell, record.values()) for record in records)]
    csv.writer(file, lineterminator="\n").writerows(lines)
    return file.getvalue()


def _as_json(table: TableSummary) -> dict[str, Any]:
    return {
        "title": table.title,
        "records": list(_records(table)),
        "metric": table.metric,
        "intervals": table.intervals,
        "gains": table.gains,
        "grids": list(grids(table).values()),
        "grid_titles": list(grids(table)),
        "runs": {row.label: row.runs for row in table.rows},
        "notes": list(notes(table)),
    }
