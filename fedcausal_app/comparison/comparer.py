"""A whole comparison: plan it, do the runs that are missing, and keep its tables up to date."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from fedcausal_app.clients.encoding_time import announce_encoding
from fedcausal_app.common.events import EventSink, listening
from fedcausal_app.common.names import counted
from fedcausal_app.comparison.cost import Estimator
from fedcausal_app.comparison.folders import RunFolders
from fedcausal_app.comparison.gains import add_intervals
from fedcausal_app.comparison.listing import DataListing
from fedcausal_app.comparison.plan import plan_table
from fedcausal_app.comparison.published import published_figures, shipped_recipes
from fedcausal_app.comparison.recipe import Recipe, overridden
from fedcausal_app.comparison.summary import Outcomes, TableSummary, summarise
from fedcausal_app.comparison.tables import Grid, grids, notes, write_tables
from fedcausal_app.engines.pool import Pool
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.selection import selection_score
from fedcausal_app.evaluation.tables import html_sentences, html_table, percent
from fedcausal_app.methods import registry
from fedcausal_app.settings import Settings
from fedcausal_app.stored import migrations
from fedcausal_app.stored.files import locked, read_json

_ADOPTED = "An earlier release did some of these runs, with its own code and defaults."
_WRITTEN = ("table.md", "table.tex", "table.csv", "result.json")


@dataclass(frozen=True)
class Comparison:
    """A comparison's results. It is path-like, and stands for its folder."""

    folder: Path
    failed: int = 0  # how many runs failed
    shown: dict[str, Grid] = field(default_factory=dict, repr=False, compare=False)  # by title
    notes: list[str] = field(default_factory=list, repr=False, compare=False)

    @property
    def records(self) -> list[dict[str, Any]]:
        """The rows of `table.csv`."""
        return [record for table in self._tables() for record in table["records"]]

    @property
    def gains(self) -> list[dict[str, Any]]:
        """With a row `local`: what each site gains by each method, with its interval."""
        tables = self._tables()
        return [{"table": table["title"], **gain} for table in tables for gain in table["gains"]]

    def _tables(self) -> list[dict[str, Any]]:
        return migrations.comparison_tables(read_json(self.folder / "comparison.json"))

    def __fspath__(self) -> str:
        return str(self.folder)

    def _repr_html_(self) -> str:
        tables = (html_table(grid, title) for title, grid in self.shown.items())
        return "".join(tables) + html_sentences([*self.notes, f"Saved in {self.folder}"])


class Comparer:
    """Plans a comparison's runs, to `preview` or to `run` them. `given` overrides each recipe."""

    def __init__(
        self, recipes: Sequence[Recipe], given: Recipe, out: Path, jobs: int | None, is_dry: bool
    ) -> None:
        self._out = out
        self._listing = DataListing(is_dry)
        self._outcomes = Outcomes()
        taken = [name for name in _WRITTEN if os.path.lexists(out / name)]
        if taken and not (out / "comparison.json").exists():
            raise InputError(f"{out} holds a {taken[0]} that is no comparison's. Change --out.")
        self._folders = RunFolders(out)
        self._tables = [
            plan_table(overridden(recipe, given), self._folders, self._listing)
            for recipe in recipes
        ]
        runs = list({run.out: run for table in self._tables for run in table.runs()}.values())
        for run in runs:
            self._listing.sites(run)
        if not is_dry:  # it may download an encoder's configuration
            for run in {(run.algorithm, run.backbone, run.frozen): run for run in runs}.values():
                registry.create(run).check_backbone()
        papers = [*recipes, *shipped_recipes()]
        self._published = [[published_figures(row, papers) for row in t.rows] for t in self._tables]
        self._pool = Pool(runs, jobs)
        self._has_report = runs[0].report

    def preview(self, sink: EventSink) -> None:
        """Say what would run, what is missing and what it would cost."""
        estimator = Estimator(self._listing, self._pool.resources.threads)
        lines = [["Run", "Expected time"]]
        costs = []
        for run in self._wanted(guess=True):
            if not (is_done := self._outcomes.result(run)):
                costs.append(estimator.seconds(run))
            lines.append([Path(run.out).name, "done" if is_done else _duration(costs[-1])])
        sink({"event": "table", "title": "", "lines": lines})
        for text in self._listing.missing:
            sink({"event": "warning", "text": text})
        workers = self._pool.resources.workers
        known = [cost for cost in costs if cost is not None]
        text = f"{len(costs)} of {len(lines) - 1} runs to do"
        if known:
            total = max(sum(known) / workers, *known)
            text += f": roughly {_duration(total)} on {counted(workers, 'worker')}"
        if unknown := len(costs) - len(known):
            text += f". The cost of {unknown} is not known until what they need is here"
        sink({"event": "note", "text": f"{text}."})

    def run(self, sink: EventSink) -> Comparison:
        """Do the missing runs, and write the tables and the report."""
        tried: set[str] = set()
        is_done = self._outcomes.result
        busy = f"Another comparison is writing {self._out}. Wait for it."
        with locked(self._out, busy), self._pool:
            self._write()
            # A second wave has the seeds that waited for the grid's choice.
            while runs := [r for r in self._wanted() if not (r.out in tried or is_done(r))]:
                tried |= {run.out for run in runs}
                self._run_wave(runs, sink)
            with listening(sink):
                tables = self._write(is_final=True)
                if self._has_report:
                    from fedcausal_app.experiment.reports import report_on, report_quietly

                    report_quietly(report_on, self._out)
        for table in tables:
            for title, grid in grids(table).items():
                sink({"event": "table", "title": title, "lines": grid})
            for note in notes(table):
                sink({"event": "note", "text": note})
        sink({"event": "note", "text": f"Saved in {self._out}"})
        failed = {folder for table in tables for row in table.rows for folder in row.failures}
        shown = {title: grid for table in tables for title, grid in grids(table).items()}
        said = [note for table in tables for note in notes(table)]
        return Comparison(self._out, len(failed), shown, said)

    def _run_wave(self, runs: list[Settings], sink: EventSink) -> None:
        """Do these runs. After each, rewrite the tables and say how it ended."""
        started = time.monotonic()
        sink({"event": "note", "text": f"{counted(len(runs), 'run')} to do"})
        with listening(sink):
            announce_encoding(runs)
        for done, run in enumerate(self._pool.each(runs, self._listing.snapshot), 1):
            self._write()
            result = self._outcomes.result(run)
            how = "done" if result else f"failed ({self._outcomes.failure(run)})"
            if result and result["validation"]:
                how = f"validation {percent(selection_score(result['validation'], run.select_by))}"
            left = (time.monotonic() - started) * (len(runs) / done - 1)
            text = f"{done}/{len(runs)} {Path(run.out).name}: {how}, {_duration(left)} left"
            sink({"event": "note", "text": text})

    def _wanted(self, guess: bool = False) -> list[Settings]:
        """The runs that are needed, seed by seed, so that a table fills evenly.

        With `guess`, a grid whose best point is not known yet is taken to choose its first.
        """
        runs: list[Settings] = []
        for table in self._tables:
            for cell in (cell for row in table.rows for cell in row.cells):
                runs += self._outcomes.wanted(table, cell)
                if guess and self._outcomes.choose(cell, first_seed_only=True) is None:
                    runs += cell.first
        return sorted({run.out: run for run in runs}.values(), key=lambda run: run.seed)

    def _write(self, is_final: bool = False) -> list[TableSummary]:
        tables = [summarise(table, self._outcomes) for table in self._tables]
        adopted = {run["folder"] for run in self._folders.adopted.values()}
        for table, published in zip(tables, self._published, strict=True):
            for row, figures in zip(table.rows, published, strict=True):
                row.published = figures
            if adopted & {name for row in table.rows for name in row.runs}:
                table.warnings.append(_ADOPTED)
            if is_final:
                add_intervals(table)
        write_tables(self._out, tables, self._folders.adopted)
        return tables


def _duration(seconds: float | None) -> str:
    return "unknown" if seconds is None else str(timedelta(seconds=round(seconds)))
