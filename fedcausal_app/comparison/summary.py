"""From finished runs to a table's figures. Settings are picked on source validation data alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from fedcausal_app.comparison.plan import Cell, Row, Table
from fedcausal_app.errors import DamagedFileError
from fedcausal_app.evaluation.headline import leading_metric_of
from fedcausal_app.evaluation.metrics import is_in_distribution
from fedcausal_app.evaluation.selection import mean_over_sites, rank
from fedcausal_app.evaluation.tables import ALL
from fedcausal_app.run_folder import read_result, read_rounds, validation_by_site
from fedcausal_app.settings import Settings
from fedcausal_app.storage import damaged

METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "auc")
SPANS = ("id_average", "id_worst", "ood_average", "ood_worst")
COSTS = ("seconds", "megabytes")


Result = dict[str, Any]
Key = tuple[str, str]  # a test or ALL, and a metric


class Finished(NamedTuple):
    """A run whose figures stand in a row."""

    holdout: str
    settings: Settings
    result: Result


class Figure(NamedTuple):
    mean: float
    std: float | None  # over seeds
    seeds: int


@dataclass
class RowSummary:
    label: str
    seeds: int
    figures: dict[Key, Figure] = field(default_factory=dict)
    published: dict[Key, float] = field(default_factory=dict)
    chosen: dict[str, str] = field(default_factory=dict)  # for each holdout, the grid's point
    runs: list[str] = field(default_factory=list)  # the folders behind the figures
    failures: dict[str, str] = field(default_factory=dict)  # folder: why
    waiting: int = 0
    by_seed: list[list[Finished]] = field(default_factory=list)

    @property
    def status(self) -> str:
        return "failed" if self.failures else "unfinished" if self.waiting else "done"


@dataclass
class TableSummary:
    title: str
    rows: list[RowSummary]
    warnings: list[str]
    metric: str  # that it leads with
    # These two wait until all runs have ended, and are filled in by `gains.add_intervals`.
    intervals: list[dict[str, Any]] = field(default_factory=list)
    gains: list[dict[str, Any]] = field(default_factory=list)

    @property
    def tests(self) -> list[str]:
        names = (test for row in self.rows for test, _ in row.figures if test != ALL)
        return list(dict.fromkeys(names))


class Outcomes:
    """What each run's folder says. A finished run is read once."""

    def __init__(self) -> None:
        self._results: dict[str, Result] = {}

    def result(self, run: Settings) -> Result | None:
        """`None` also for a damaged run, which an attempt then mends or sets aside."""
        if run.out not in self._results:
            with suppress(DamagedFileError):
                self._results[run.out] = _with_costs(read_result(Path(run.out)), Path(run.out))
        return self._results.get(run.out)

    def failure(self, run: Settings) -> str | None:
        path = Path(run.out, "error.txt")
        if self.result(run) or not path.exists():
            return None
        return path.read_text(encoding="utf-8", errors="replace").partition("\n")[0] or "unknown"

    def choose(self, cell: Cell, first_seed_only: bool) -> str | None:
        """The grid's best point; `None` while it is open. A point that failed cannot win."""
        if len(cell.candidates) == 1:
            return next(iter(cell.candidates))
        ranks = {}
        for point, runs in cell.candidates.items():
            runs = runs[:1] if first_seed_only else runs
            if any(map(self.failure, runs)):
                continue
            scores = [result["validation"] for result in map(self.result, runs) if result]
            if len(scores) < len(runs):
                return None
            ranks[point] = rank(mean_over_sites(scores), runs[0].select_by)
        return max(ranks, key=ranks.__getitem__, default=None)

    def wanted(self, table: Table, cell: Cell) -> list[Settings]:
        """The runs that the cell is known to need."""
        if table.recipe.tune_on == "all-seeds":
            return [run for runs in cell.candidates.values() for run in runs]
        best = self.choose(cell, first_seed_only=True)
        return [
            run
            for point, runs in cell.candidates.items()
            for run in (runs if point == best else runs[:1])
        ]


def _with_costs(result: Result, folder: Path) -> Result:
    records = read_rounds(folder)
    try:
        by_site = [scores["accuracy"] for scores in validation_by_site(result, records).values()]
        traffic = sum(sum(record["bytes"].values()) for record in records)
    except (KeyError, StopIteration) as error:
        raise damaged(folder / "rounds.jsonl", ValueError("it lacks the kept round")) from error
    return result | {"worst_validation": min(by_site, default=None), "megabytes": traffic / 1e6}


def summarise(table: Table, outcomes: Outcomes) -> TableSummary:
    rows = [_summarise_row(table, row, outcomes) for row in table.rows]
    results = [run.result for row in rows for runs in row.by_seed for run in runs]
    warnings = dict.fromkeys(text for result in results for text in result["warnings"])
    for run in map(Path, dict.fromkeys(one.out for one in table.runs())):
        for aside in sorted([*run.parent.glob(f"{run.name}.damaged-*"), *run.glob("*.damaged-*")]):
            place = aside.relative_to(run.parent.parent)
            warnings[f"{place} was damaged. It is set aside, and made again."] = None
    return TableSummary(table.title, rows, list(warnings), leading_metric_of(results))


def column(test: str, holdout: str, holdouts: Sequence[str]) -> str:
    """A test's heading, which names its run's targets where the test alone would be ambiguous."""
    is_plain = len(holdouts) == 1 or not any("+" in one for one in holdouts)
    return test if is_plain or "+" not in holdout else f"{test} ({holdout})"


def _summarise_row(table: Table, row: Row, outcomes: Outcomes) -> RowSummary:
    seeds = len(next(iter(row.cells[0].candidates.values())))
    summary, holdouts = RowSummary(row.label, seeds), [cell.holdout for cell in row.cells]
    summary.by_seed = [[] for _ in range(seeds)]
    for cell in row.cells:
        for run in outcomes.wanted(table, cell):
            if why := outcomes.failure(run):
                summary.failures[Path(run.out).name] = why
            elif not outcomes.result(run):
                summary.waiting += 1
        point = outcomes.choose(cell, table.recipe.tune_on == "first-seed")
        if point:
            summary.chosen[cell.holdout] = point
        for seed, run in enumerate([] if point is None else cell.candidates[point]):
            if result := outcomes.result(run):
                summary.by_seed[seed].append(Finished(cell.holdout, run, result))
                summary.runs.append(Path(run.out).name)

    values = defaultdict(list)
    for runs in summary.by_seed:
        for key, value in _figures_of_seed(runs, holdouts):
            if value is not None:
                values[key].append(value)
    for key, found in values.items():
        summary.figures[key] = Figure(fmean(found), stdev(found) if found[1:] else None, len(found))
    return summary


def _figures_of_seed(
    runs: Sequence[Finished], holdouts: Sequence[str]
) -> Iterator[tuple[Key, float | None]]:
    shown: list[Result] = []
    spans: dict[str, list[Result]] = {"id": [], "ood": []}
    for holdout, settings, result in runs:
        is_id = {
            name: is_in_distribution(name, settings.source_p, result["sites"])
            for name in result["tests"]
        }
        if result["validation"] and not any(is_id.values()):
            spans["id"].append(
                result["validation"] | {"worst_accuracy": result["worst_validation"]}
            )
        for name, test in result["tests"].items():
            spans["id" if is_id[name] else "ood"].append(test)
            if not (is_id[name] and holdout):
                shown.append(test)
                heading = column(name, holdout, holdouts)
                yield from (((heading, metric), test.get(metric)) for metric in METRICS)
    if len(runs) < len(holdouts):  # a mean over some of the targets would mislead
        return
    for metric in METRICS:
        found = [test[metric] for test in shown if test.get(metric) is not None]
        yield (ALL, metric), fmean(found) if found else None
    for span, tests in spans.items():
        if tests:
            yield (ALL, f"{span}_average"), fmean(test["accuracy"] for test in tests)
            worst = (test.get("worst_accuracy") for test in tests)
            lows = [
                test["accuracy"] if low is None else low
                for test, low in zip(tests, worst, strict=True)
            ]
            yield (ALL, f"{span}_worst"), min(lows)
    for cost in COSTS:
        yield (ALL, cost), fmean(result[cost] for _, _, result in runs)
