"""The report of a comparison."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedcausal_app.common.names import counted
from fedcausal_app.evaluation import runs as stored
from fedcausal_app.evaluation.headline import TITLES, leading_metric_of
from fedcausal_app.evaluation.intervals import Estimate
from fedcausal_app.evaluation.tables import ALL, percent
from fedcausal_app.report import charts
from fedcausal_app.report.findings import SHORTCUT_HOW
from fedcausal_app.report.page import Fact, Page, PageTable, Section
from fedcausal_app.report.run import (
    P_HOW,
    against_p,
    describe_interval,
    fact_to_compare,
    weakest_facts,
)
from fedcausal_app.stored import migrations
from fedcausal_app.stored.files import damaged, read_json


def comparison_page(folder: Path) -> Page:
    """The page of the comparison in `folder`, with a section for each of its tables."""
    tables = migrations.comparison_tables(read_json(folder / "comparison.json"))
    methods = counted(len({label for table in tables for label in table["runs"]}), "method")
    summary = f"{methods}. Tables give percent, ± the standard deviation over seeds."
    page = Page(f"Comparison on {', '.join(table['title'] for table in tables)}", summary)
    for table in tables:
        title = table["title"]
        rows = _FinishedRows(table, folder)
        page.facts += rows.facts(f" on {title}" if len(tables) > 1 else "")
        page.warnings += [note for note in table["notes"] if note not in page.warnings]
        grids = [
            PageTable(*pair) for pair in zip(table["grid_titles"], table["grids"], strict=True)
        ]
        page.sections.append(Section(title, list(rows.figures()), grids))
    return page


def _finished_run(folder: Path) -> stored.FinishedRun:
    if not isinstance(run := stored.read_run(folder), stored.FinishedRun):
        raise damaged(folder, ValueError("it has no result"))
    return run


class _FinishedRows:
    """The rows of one table in `comparison.json` that have all of their runs."""

    def __init__(self, table: Mapping[str, Any], folder: Path) -> None:
        self._table = table
        self._totals = {row["method"]: row for row in table["records"] if row["test"] == ALL}
        self._runs = {
            label: [_finished_run(folder / "runs" / Path(name).name) for name in names]
            for label, names in table["runs"].items()
            if self._totals[label]["status"] == "done"
        }
        every = [run for runs in self._runs.values() for run in runs]
        self._metric = leading_metric_of(run.result for run in every)
        self._label = f"{TITLES[self._metric]} on images like the sources'"
        if any(run.unseen for run in every):
            self._label = f"{TITLES[self._metric]} at unseen sites"
            if any(run.settings.adapt for run in every):
                self._label += ", adapted to them"
        # Wilson's intervals stand in for a row that has no resampled one.
        means = {
            name: stored.mean_estimate(runs, self._metric) for name, runs in self._runs.items()
        }
        for row in table["intervals"]:
            means[row["method"]] = Estimate(row["value"], row["low"], row["high"])
        scores = [(name, mean) for name, mean in means.items() if mean]
        self._scores = dict(sorted(scores, key=lambda row: -row[1].value))  # the best first

    def facts(self, where: str) -> list[Fact]:
        """The best method's score, its baselines, and its weakest site and class."""
        if not self._scores:
            why = "No site was tested" if self._runs else "No method has all of its runs"
            return [Fact(self._label + where, "None", why)]
        name, *baselines = stored.best_and_baselines({row: self._runs[row] for row in self._scores})
        best = self._scores[name]
        detail = f"{name}, the best method; {describe_interval(best)}"
        facts = [Fact(self._label + where, percent(best.value), detail, starts_row=True)]
        if (validation := stored.mean_validation(self._runs[name], self._metric)) is not None:
            subject = f"In the test, {name}"
            facts.append(fact_to_compare("Its source validation", validation, subject, best.value))
        for base in baselines:
            score = self._scores[base].value
            facts.append(fact_to_compare(f"Baseline: {base}", score, name, best.value))
        return facts + weakest_facts(self._runs[name], self._metric)

    def figures(self) -> Iterator[charts.Chart]:
        """The charts that set the rows side by side."""
        metric, done = self._metric, self._scores
        if not done:
            return
        of = f", {self._table['title']}"
        how = "Whiskers are 95% intervals. Where they overlap, the order may be due to chance."
        yield charts.whiskers(self._label + of, how, done, TITLES[metric], metric)

        by_p = {name: against_p(self._accuracies(name)) for name in done}
        if next(iter(by_p.values()))[0]:
            yield charts.lines("Accuracy against p" + of, P_HOW, by_p, "p", "Accuracy")
        curves = {name: self._runs[name][0].validation_curve(metric) for name in done}
        if curves := {name: curve for name, curve in curves.items() if curve[0]}:
            how = "Each method's first run. A curve that rises sooner needs fewer rounds."
            yield charts.lines("Validation by round" + of, how, curves, "Round", TITLES[metric])
        if shortcuts := self._analysed("shortcut"):
            values = {name: {"shortcut": share} for name, share in shortcuts.items()}
            yield charts.bars("Shortcut score" + of, SHORTCUT_HOW, values, "Predictions changed")
        if redundancy := self._analysed("redundancy"):
            how = "If redundant features generalise better, the points rise toward the right."
            series = {name: ([value], [done[name].value]) for name, value in redundancy.items()}
            yield charts.scatter("Feature redundancy" + of, how, series, "Redundancy", self._label)
        for cost, unit in (("seconds", "Seconds"), ("megabytes", "MB")):
            values = {name: {cost: self._totals[name][cost]} for name in done}
            how = "The mean cost of one run. A shorter bar is cheaper."
            yield charts.bars(f"{cost.title()} of a run{of}", how, values, unit, percent=False)

    def _accuracies(self, name: str) -> dict[str, float]:
        rows = [row for row in self._table["records"] if row["method"] == name]
        return {row["test"]: row["accuracy"] for row in rows if row["accuracy"] is not None}

    def _analysed(self, key: str) -> dict[str, float]:
        means = {name: stored.mean_analysis(self._runs[name], key) for name in self._scores}
        return {name: mean for name, mean in means.items() if mean is not None}
