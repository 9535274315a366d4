"""From finished runs to a table's figures. Settings are picked on source validation data alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from fedcausal_app.comparison.plan import Cell, Row, Table
from fedcausal_app.comparison.recipe import Recipe
from fedcausal_app.errors import DamagedFileError
from fedcausal_app.evaluation.headline import leading_metric_of, unseen_tests
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.evaluation.runs import read_failure
from fedcausal_app.evaluation.selection import mean_over_sites, rank
from fedcausal_app.evaluation.tables import ALL
from fedcausal_app.methods import registry
from fedcausal_app.settings import Settings
from fedcausal_app.stored.files import damaged
from fedcausal_app.stored.result import RunResult, read_result, validation_by_site
from fedcausal_app.stored.run_folder import read_rounds

# The figures of a row, and their headings. ID is in distribution, and OOD out of it.
METRICS = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced"}
METRICS |= {"macro_f1": "Macro-F1", "auc": "AUC", "average_precision": "Average precision"}
METRICS |= {"accuracy_with_copies": "Accuracy with copies", "auc_with_copies": "AUC with copies"}
SPANS = {"id_average": "ID average", "id_worst": "ID worst"}
SPANS |= {"ood_average": "OOD average", "ood_worst": "OOD worst"}
COSTS = {"seconds": "Seconds", "megabytes": "MB"}

Key = tuple[str, str]  # a test or ALL, and a metric


class Result(RunResult):
    """A run's result, with what its log of rounds adds."""

    worst_validation: float | None
    megabytes: float


class Finished(NamedTuple):
    """A finished run that counts toward a row's figures."""

    holdout: str
    settings: Settings
    result: Result


class Figure(NamedTuple):
    """One number of a table: the mean and the standard deviation over so many seeds."""

    mean: float
    std: float | None
    seeds: int


@dataclass
class RowSummary:
    """One row's figures so far, and the state of its runs."""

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
        """One of `failed`, `unfinished` and `done`."""
        return "failed" if self.failures else "unfinished" if self.waiting else "done"


@dataclass
class TableSummary:
    """One table's rows and warnings so far."""

    title: str
    rows: list[RowSummary]
    warnings: list[str]
    metric: str  # the score that it leads with
    # These two wait until all runs have ended, and are filled in by `gains.add_intervals`.
    intervals: list[dict[str, Any]] = field(default_factory=list)
    gains: list[dict[str, Any]] = field(default_factory=list)

    @property
    def tests(self) -> list[str]:
        """The headings of the tests that any row has a figure for."""
        names = (test for row in self.rows for test, _ in row.figures if test != ALL)
        return list(dict.fromkeys(names))


class Outcomes:
    """What each run's folder says. A finished run is read once."""

    def __init__(self) -> None:
        self._results: dict[str, Result] = {}

    def result(self, run: Settings) -> Result | None:
        """The run's result with its costs. `None` if it is unfinished or damaged."""
        if run.out not in self._results:
            with suppress(DamagedFileError):
                self._results[run.out] = _with_costs(read_result(Path(run.out)), Path(run.out))
        return self._results.get(run.out)

    def failure(self, run: Settings) -> str | None:
        """Why the run failed, in one line. `None` if it has not failed."""
        return None if self.result(run) else read_failure(Path(run.out))

    def choose(self, cell: Cell, first_seed_only: bool) -> str | None:
        """The grid's best point; `None` until its runs have ended. A failed point cannot win."""
        if len(cell.candidates) == 1:
            return next(iter(cell.candidates))
        ranks = {}
        for point, runs in cell.candidates.items():
            runs = runs[:1] if first_seed_only else runs
            if any(map(self.failure, runs)):
                continue
            scores = [result["validation"] or {} for result in map(self.result, runs) if result]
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


def _with_costs(result: RunResult, folder: Path) -> Result:
    records = read_rounds(folder)
    try:
        by_site = [scores["accuracy"] for scores in validation_by_site(result, records).values()]
        traffic = sum(sum(record["bytes"].values()) for record in records)
    except (KeyError, StopIteration) as error:
        raise damaged(folder / "rounds.jsonl", ValueError("it lacks the kept round")) from error
    return {**result, "worst_validation": min(by_site, default=None), "megabytes": traffic / 1e6}


def summarise(table: Table, outcomes: Outcomes) -> TableSummary:
    """The table's figures, from the runs that have finished so far."""
    rows = [_summarise_row(table, row, outcomes) for row in table.rows]
    results = [run.result for row in rows for runs in row.by_seed for run in runs]
    caveats = filter(None, (registry.load(run.algorithm).caveat for run in table.runs()))
    warnings = dict.fromkeys(
        [
            *caveats,
            *_unlike_defaults(table.recipe, results),
            *(text for result in results for text in result["warnings"]),
        ]
    )
    for run in map(Path, dict.fromkeys(run.out for run in table.runs())):
        for aside in sorted([*run.parent.glob(f"{run.name}.damaged-*"), *run.glob("*.damaged-*")]):
            place = aside.relative_to(run.parent.parent)
            warnings[f"{place} was damaged. It is set aside, and made again."] = None
    return TableSummary(table.title, rows, list(warnings), leading_metric_of(results))


def column(test: str, holdout: str, holdouts: Sequence[str]) -> str:
    """A test's heading, which names its run's targets where the test alone would be ambiguous."""
    return f"{test} ({holdout})" if "+" in holdout and len(holdouts) > 1 else test


def _summarise_row(table: Table, row: Row, outcomes: Outcomes) -> RowSummary:
    seeds = len(row.cells[0].first)
    summary = RowSummary(row.label, seeds, by_seed=[[] for _ in range(seeds)])
    for cell in row.cells:
        for run in outcomes.wanted(table, cell):
            if why := outcomes.failure(run):
                summary.failures[Path(run.out).name] = why
            elif not outcomes.result(run):
                summary.waiting += 1
        point = outcomes.choose(cell, table.recipe.tune_on == "first-seed")
        if point is None:
            continue
        if point:  # without a grid, the only point has no name
            summary.chosen[cell.holdout] = point
        for seed, run in enumerate(cell.candidates[point]):
            if result := outcomes.result(run):
                summary.by_seed[seed].append(Finished(cell.holdout, run, result))
                summary.runs.append(Path(run.out).name)

    values = defaultdict(list)
    for runs in summary.by_seed:
        for key, value in _figures_of_seed(runs, [cell.holdout for cell in row.cells]):
            if value is not None:
                values[key].append(value)
    for key, by_seed in values.items():
        summary.figures[key] = Figure(
            fmean(by_seed), stdev(by_seed) if by_seed[1:] else None, len(by_seed)
        )
    return summary


def _figures_of_seed(
    runs: Sequence[Finished], holdouts: Sequence[str]
) -> Iterator[tuple[Key, float | None]]:
    """A row's figures at one seed, from that seed's run for each set of targets."""
    shown: list[Metrics] = []
    spans: dict[str, list[Metrics]] = {"id": [], "ood": []}
    for holdout, settings, result in runs:
        unseen = unseen_tests(result, settings.source_p)
        if result["validation"] and len(unseen) == len(result["tests"]):
            worst = {"worst_accuracy": result["worst_validation"]}
            spans["id"].append(result["validation"] | worst)
        for name, test in result["tests"].items():
            spans["ood" if name in unseen else "id"].append(test)
            if name in unseen or not holdout:
                shown.append(test)
                heading = column(name, holdout, holdouts)
                yield from (((heading, metric), test.get(metric)) for metric in METRICS)
    if len(runs) < len(holdouts):  # a mean over some of the targets would mislead
        return
    for metric in METRICS:
        scores = [test[metric] for test in shown if test.get(metric) is not None]
        yield (ALL, metric), fmean(scores) if scores else None
    for span, tests in spans.items():
        if tests:
            yield (ALL, f"{span}_average"), fmean(test["accuracy"] for test in tests)
            yield (ALL, f"{span}_worst"), min(map(_worst_accuracy, tests))
    for cost in COSTS:
        yield (ALL, cost), fmean(dict[str, Any](result)[cost] for _, _, result in runs)


def _worst_accuracy(scores: Metrics) -> float:
    worst = scores.get("worst_accuracy")
    return float(scores["accuracy"] if worst is None else worst)


def _unlike_defaults(recipe: Recipe, results: Sequence[Mapping[str, Any]]) -> list[str]:
    """A warning if the methods' default backbones differ, which a reader would not expect."""
    names = sorted({result["backbone"] for result in results})
    layers = recipe.settings, recipe.grid, recipe.sweep, *recipe.methods
    if len(names) < 2 or any("backbone" in layer for layer in layers):
        return []
    return [f"The methods' default backbones differ: {', '.join(names)}. Give one as --backbone."]
