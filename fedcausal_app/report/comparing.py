"""The report of a comparison."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from fedcausal_app.comparison.summary import ALL
from fedcausal_app.experiment.tables import percent
from fedcausal_app.report import charts
from fedcausal_app.report.answer import points, weakest
from fedcausal_app.report.course import P_HOW, against_p, by_round
from fedcausal_app.report.page import Fact, Page, Section, Table
from fedcausal_app.report.stored import StoredRun
from fedcausal_app.storage import read_json

Rows = Mapping[str, Mapping[str, Any]]  # each method's record for all tests


def comparison_page(folder: Path) -> Page:
    tables = read_json(folder / "comparison.json")["tables"]
    methods = dict.fromkeys(label for table in tables for label in table["runs"])
    summary = f"{len(methods)} method(s). Tables give percent, ± the deviation over seeds."
    page = Page(f"Comparison on {', '.join(table['title'] for table in tables)}", summary)
    for table in tables:
        title = table["title"]
        rows = {one["method"]: one for one in table["records"] if one["test"] == ALL}
        runs = {
            label: [StoredRun.read(folder / "runs" / Path(name).name) for name in names]
            for label, names in table["runs"].items()
        }
        rows = {name: row for name, row in rows.items() if row["status"] == "done"}
        page.facts += _facts(rows, runs, f" on {title}" * (len(tables) > 1))
        page.warnings += [note for note in table["notes"] if note not in page.warnings]
        names = [f"{title}: accuracy by test", f"{title}: summary"][-len(table["grids"]) :]
        grids = [Table(*pair) for pair in zip(names, table["grids"], strict=True)]
        page.sections.append(Section(title, list(_charts(table, rows, runs)), grids))
    return page


def _measure(rows: Rows, runs: Mapping[str, list[StoredRun]]) -> tuple[str, str]:
    is_adapted = any(run.settings.adapt for found in runs.values() for run in found)
    if any(row["ood_average"] is not None for row in rows.values()):
        return "ood_average", "Accuracy at unseen sites" + ", adapted to them" * is_adapted
    return "id_average", "Accuracy on images like the sources'"


def _interval(row: Mapping[str, Any], key: str) -> tuple[float, float]:
    """Student's 95% interval over seeds, which for one seed is a point."""
    from scipy.special import stdtrit

    mean, deviation, seeds = row[key], row[f"{key}_std"], row["seeds"]
    reach = float(stdtrit(seeds - 1, 0.975)) * deviation / seeds**0.5 if deviation else 0
    return max(mean - reach, 0), min(mean + reach, 1)


def _facts(rows: Rows, runs: Mapping[str, list[StoredRun]], where: str) -> Iterator[Fact]:
    key, label = _measure(rows, runs)
    if not (done := {name: row for name, row in rows.items() if row[key] is not None}):
        yield Fact(
            label + where, "None", "No site was tested" if rows else "No method has all of its runs"
        )
        return
    name = max(done, key=lambda name: done[name][key])
    best, (low, high) = done[name], _interval(done[name], key)
    spread = f"95% interval over {best['seeds']} seeds {percent(low)} to {percent(high)}"
    detail = f"{name}, the best row; {spread if best['seeds'] > 1 else 'one seed, so no interval'}"
    yield Fact(label + where, percent(best[key]), detail, starts_row=True)
    if scores := [run.result["validation"] for run in runs[name] if run.result.get("validation")]:
        validation = fmean(one["accuracy"] for one in scores)
        yield Fact(
            "Its source validation",
            percent(validation),
            f"the test is {points(best[key] - validation)}",
        )
    if others := [other for other in done if other != name]:
        base = "fedavg" if "fedavg" in others else others[0]
        lead = f"the best row is {points(best[key] - done[base][key])}"
        yield Fact(f"Baseline: {base}", percent(done[base][key]), lead)
    yield from weakest([run for run in runs[name] if run.result])


def _charts(
    table: Mapping[str, Any], rows: Rows, runs: Mapping[str, list[StoredRun]]
) -> Iterator[charts.Chart]:
    (key, label), of = _measure(rows, runs), f", {table['title']}"
    done = {name: row for name, row in rows.items() if row[key] is not None}
    if not done:
        return
    done = dict(sorted(done.items(), key=lambda item: -item[1][key]))
    spans = {name: _interval(row, key) for name, row in done.items()}
    how = "Whiskers are 95% intervals over seeds. Where they overlap, the order may be chance."
    yield charts.bars(
        label + of, how, {n: {key: row[key]} for n, row in done.items()}, "Accuracy", spans=spans
    )

    def accuracies(name: str) -> dict[str, float]:
        own = (
            one for one in table["records"] if one["method"] == name and one["accuracy"] is not None
        )
        return {one["test"]: one["accuracy"] for one in own if one["test"] != ALL}

    if any(test.startswith("p=") for test in accuracies(next(iter(done)))):
        series = {name: against_p(accuracies(name)) for name in done}
        yield charts.lines("Accuracy against p" + of, P_HOW, series, "p", "Accuracy")
    curves = {
        name: by_round(runs[name][0].records, lambda r: (r["validation"] or {}).get("accuracy"))
        for name in done
    }
    how = "Each method's first run, on the sources' validation images. Higher sooner is cheaper."
    if curves := {name: curve for name, curve in curves.items() if curve[0]}:
        yield charts.lines("Validation by round" + of, how, curves, "Round", "Accuracy")

    def analysed(what: str) -> dict[str, float]:
        found = {
            name: [(run.analysis.get("validation") or {}).get(what) for run in runs[name]]
            for name in done
        }
        return {name: float(np.mean(np.array(v))) for name, v in found.items() if None not in v}

    if shortcuts := analysed("shortcut"):
        how = "How often a prediction changes when only colour and texture do. Lower is sturdier."
        values = {name: {"shortcut": share} for name, share in shortcuts.items()}
        yield charts.bars("Shortcut score" + of, how, values, "Predictions changed")
    if redundancy := analysed("redundancy"):
        how = "FedUni's paper expects more redundant features to do better: up and right."
        series = {name: ([value], [done[name][key]]) for name, value in redundancy.items()}
        yield charts.scatter("Feature redundancy" + of, how, series, "Redundancy", label)
    for cost, unit in (("seconds", "Seconds"), ("megabytes", "MB")):
        values = {name: {cost: row[cost]} for name, row in done.items()}
        yield charts.bars(
            f"{cost.title()} of a run{of}", "Shorter is cheaper.", values, unit, False
        )
