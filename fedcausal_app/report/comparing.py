"""The report of a comparison."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fedcausal_app.evaluation.headline import TITLES, intervals_of, leading_metric_of
from fedcausal_app.evaluation.resampling import Estimate
from fedcausal_app.evaluation.tables import ALL, percent
from fedcausal_app.report import charts
from fedcausal_app.report.headline import points, weakest
from fedcausal_app.report.page import Fact, Page, Section, Table
from fedcausal_app.report.stored import StoredRun
from fedcausal_app.report.training_curves import P_HOW, against_p, by_round
from fedcausal_app.settings.schema import REFERENCE_METHODS
from fedcausal_app.storage import read_json

Rows = Mapping[str, Mapping[str, Any]]  # each method's record for all tests
Runs = Mapping[str, list[StoredRun]]  # each finished row's


class _Headline(NamedTuple):
    """The score that the page leads with, and each finished row's value and interval."""

    metric: str
    label: str
    rows: dict[str, Estimate]  # the best first


def comparison_page(folder: Path) -> Page:
    tables = read_json(folder / "comparison.json")["tables"]
    methods = dict.fromkeys(label for table in tables for label in table["runs"])
    summary = f"{len(methods)} method(s). Tables give percent, ± the deviation over seeds."
    page = Page(f"Comparison on {', '.join(table['title'] for table in tables)}", summary)
    for table in tables:
        title = table["title"]
        rows = {one["method"]: one for one in table["records"] if one["test"] == ALL}
        rows = {name: row for name, row in rows.items() if row["status"] == "done"}
        runs = {
            label: [StoredRun.read(folder / "runs" / Path(name).name) for name in names]
            for label, names in table["runs"].items()
            if label in rows
        }
        headline = _headline(table, runs)
        page.facts += _facts(headline, runs, f" on {title}" * (len(tables) > 1))
        page.warnings += [note for note in table["notes"] if note not in page.warnings]
        in_release_0_1 = [f"{title}: accuracy by test", f"{title}: summary"][-len(table["grids"]) :]
        names = table.get("grid_titles", in_release_0_1)
        grids = [Table(*pair) for pair in zip(names, table["grids"], strict=True)]
        page.sections.append(Section(title, list(_charts(table, headline, rows, runs)), grids))
    return page


def _headline(table: Mapping[str, Any], runs: Runs) -> _Headline:
    every = [run for found in runs.values() for run in found]
    metric = leading_metric_of(run.result for run in every)
    label = f"{TITLES[metric]} on images like the sources'"
    if any(run.unseen for run in every):
        label = f"{TITLES[metric]} at unseen sites"
        label += ", adapted to them" * any(run.settings.adapt for run in every)
    rows = {name: one for name in runs if (one := _without_resampling(runs[name], metric))}
    for one in table.get("intervals", ()):
        rows[one["method"]] = Estimate(one["value"], one["low"], one["high"])
    return _Headline(metric, label, dict(sorted(rows.items(), key=lambda row: -row[1].value)))


def _without_resampling(runs: list[StoredRun], metric: str) -> Estimate | None:
    """The mean score and the mean of Wilson's bounds, for a row that has no test, or no answers."""
    found = []
    for run in runs:
        intervals = intervals_of(run.result, metric)
        found += [(run.tests[one][metric], *intervals[one]) for one in run.unseen or run.tests]
        if not run.tests and run.result["validation"]:
            found.append((run.result["validation"][metric], *intervals[None]))
    return Estimate(*np.mean(found, axis=0).tolist()) if found else None


def _facts(headline: _Headline, runs: Runs, where: str) -> Iterator[Fact]:
    metric, label, rows = headline
    if not rows:
        why = "No site was tested" if runs else "No method has all of its runs"
        yield Fact(label + where, "None", why)
        return
    references = [name for name in rows if runs[name][0].settings.method in REFERENCE_METHODS]
    name, *others = [name for name in rows if name not in references] or references
    best = rows[name]
    detail = f"{name}, the best method; 95% interval {percent(best.low)} to {percent(best.high)}"
    yield Fact(label + where, percent(best.value), detail, starts_row=True)
    if scores := [run.result["validation"] for run in runs[name] if run.result["validation"]]:
        validation = fmean(one[metric] for one in scores)
        detail = f"the test is {points(best.value - validation)}"
        yield Fact("Its source validation", percent(validation), detail)
    baselines = ["fedavg"] if "fedavg" in others else others[:1]
    for base in dict.fromkeys(one for one in [*references, *baselines] if one != name):
        lead = f"{name} is {points(best.value - rows[base].value)}"
        yield Fact(f"Baseline: {base}", percent(rows[base].value), lead)
    yield from weakest(runs[name], metric)


def _charts(
    table: Mapping[str, Any], headline: _Headline, rows: Rows, runs: Runs
) -> Iterator[charts.Chart]:
    (metric, label, done), of = headline, f", {table['title']}"
    if not done:
        return
    spans = {name: (one.low, one.high) for name, one in done.items()}
    how = "Whiskers are 95% intervals. Where they overlap, the order may be chance."
    scores = {name: {metric: one.value} for name, one in done.items()}
    yield charts.bars(label + of, how, scores, TITLES[metric], spans=spans)

    def accuracies(name: str) -> dict[str, float]:
        own = (
            one for one in table["records"] if one["method"] == name and one["accuracy"] is not None
        )
        return {one["test"]: one["accuracy"] for one in own if one["test"] != ALL}

    if any(test.startswith("p=") for test in accuracies(next(iter(done)))):
        series = {name: against_p(accuracies(name)) for name in done}
        yield charts.lines("Accuracy against p" + of, P_HOW, series, "p", "Accuracy")
    curves = {
        name: by_round(runs[name][0].records, lambda r: (r["validation"] or {}).get(metric))
        for name in done
    }
    how = "Each method's first run, on the sources' validation images. Higher sooner is cheaper."
    if curves := {name: curve for name, curve in curves.items() if curve[0]}:
        yield charts.lines("Validation by round" + of, how, curves, "Round", TITLES[metric])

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
        series = {name: ([value], [done[name].value]) for name, value in redundancy.items()}
        yield charts.scatter("Feature redundancy" + of, how, series, "Redundancy", label)
    for cost, unit in (("seconds", "Seconds"), ("megabytes", "MB")):
        values = {name: {cost: rows[name][cost]} for name in done}
        yield charts.bars(
            f"{cost.title()} of a run{of}", "Shorter is cheaper.", values, unit, False
        )
